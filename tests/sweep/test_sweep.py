from pathlib import Path

import pytest
from simulation import SMALL, receipts

pytestmark = pytest.mark.usefixtures("alone")

SWEEP = ("run", "-m", *SMALL, "arms=[eager,bf16]")
SIZES = "+arm.bf16.micro_batch=1,2,4"


def by_size(outcomes):
    def rate(config):
        if isinstance(outcome := outcomes[config.arm["bf16"].micro_batch], BaseException):
            raise outcome
        return outcome

    return {"bf16": rate}


def sizes_run(workers):
    return [config.arm["bf16"].micro_batch for config, name in workers.launched if name == "bf16"]


@pytest.mark.parametrize(
    ("rates", "outcome"),
    [
        ({1: 1500.0, 2: 3000.0, 4: 2000.0}, "Winner: bf16 with arm.bf16.micro_batch=2."),
        (
            {1: 1500.0, 2: 3000.0, 4: 2990.0},
            "No winner: the intervals of bf16 with arm.bf16.micro_batch=2 and bf16 with",
        ),
        ({1: 500.0, 2: 600.0, 4: 700.0}, "Winner: eager."),
    ],
)
def test_a_winner_is_named_only_where_intervals_separate(call, workers, rates, outcome):
    workers.rates = by_size(rates)
    done = call(*SWEEP, SIZES)
    assert done.status == 0
    assert outcome in done.out
    assert done.out.count("measured tokens/s") == 1
    assert [(r.sweep.job, r.sweep.values) for r in receipts()] == [
        (job, {"arm.bf16.micro_batch": size}) for job, size in enumerate("124")
    ]
    assert len({made.sweep.id for made in receipts()}) == 1
    assert [path.name for path in Path().iterdir()] == ["runs"]
    assert len(list(Path("runs").rglob("*.json"))) == 3


def test_each_workload_has_a_ranking_of_its_own(call, workers):
    workers.rates = {"bf16": lambda config: 250.0 * config.workload.batch_size}
    done = call(*SWEEP, "workload.batch_size=range(2,9,6)")
    assert "Workload 1. Winner: eager with workload.batch_size=2." in done.out
    assert "Workload 2. Winner: bf16 with workload.batch_size=8." in done.out


def test_a_crash_and_a_lack_of_memory_are_rows_and_the_rest_go_on(call, workers):
    workers.rates = by_size({1: RuntimeError("the driver fell over"), 2: "oom", 4: 2000.0})
    done = call(*SWEEP, SIZES)
    assert done.status == 1
    assert done.row("0", "crashed") == "0 arm.bf16.micro_batch=1 crashed"
    assert done.row("1", "bf16", "oom") == "1 arm.bf16.micro_batch=2 bf16 oom"
    assert "Job 0 crashed: the driver fell over" in done.out
    assert "Winner: bf16 with arm.bf16.micro_batch=4." in done.out
    workers.rates, workers.launched = {}, []
    assert call(*SWEEP, SIZES).status == 0
    assert sizes_run(workers) == [1]


def test_an_interrupted_sweep_resumes_without_repeating_a_job(call, workers):
    workers.rates = by_size({1: 1500.0, 2: KeyboardInterrupt(), 4: 2000.0})
    stopped = call(*SWEEP, SIZES)
    assert (stopped.status, stopped.out.count("not run"), "resumes" in stopped.err) == (130, 2, True)
    planned = call(*SWEEP, SIZES, "--dry-run")
    assert (planned.out.count("finished"), planned.out.count("to run")) == (1, 2)
    workers.rates, workers.launched = by_size({2: 3000.0, 4: 2000.0}), []
    resumed = call(*SWEEP, SIZES)
    assert (resumed.status, sizes_run(workers)) == (0, [2, 4])
    assert "0.50x" in resumed.row("0", "bf16")
    assert len({made.sweep.id for made in receipts()}) == 1


def test_only_the_same_sweep_on_the_same_data_is_resumed(call, workers):
    def jobs_run(*more):
        workers.launched.clear()
        assert call("run", "-m", *SMALL, "arms=[bf16]", "data.path=a.txt", "workload.seed=1,2", *more).status == 0
        return len(sizes_run(workers))

    Path("a.txt").write_text("some text\n")
    assert [jobs_run(), jobs_run(), jobs_run("--fresh"), jobs_run(), jobs_run("workload.lr=0.1")] == [2, 0, 2, 0, 2]
    latest = max(receipts()[:4], key=lambda made: made.sweep.id)
    Path("runs", f"{latest.id}.json").write_text(Path("runs", f"{latest.id}.json").read_text()[:-99])
    assert jobs_run() == 1
    Path("a.txt").write_text("some other text\n")
    assert jobs_run() == 2


def test_a_dry_run_runs_and_writes_nothing(call, workers):
    done = call(*SWEEP, "model=tiny,canary", "protocol.rounds=1,2", "--dry-run")
    assert (done.status, done.row("3")) == (0, "3 model=canary protocol.rounds=2 to run")
    assert call("run", *SMALL, "--dry-run").status == 0
    assert not workers.launched
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("+arm.bf16.micro_batch=4,99", "1 of 2 jobs are invalid, so none ran. job 1 (+arm.bf16.micro_batch=99)"),
        ("data.path=null,nowhere.txt", "nowhere.txt: there is no such file"),
        ("model=tiny,tinny", "no config model/tinny"),
        ("+arm.bf61.micro_batch=2,4", "no arm that runs is bf61"),
        ("workload.seed=range(1000000000)", "1 to 1,000 jobs"),
        ("workload.lr=interval(0,1)", "list them"),
        ("workload.seed=1,2 --cfg job", "--cfg does not go with -m"),
        ("workload.seed=1,2 --config-dir nowhere", "no folder nowhere"),
        ("workload.seed=1,2 out=/dev/null/x", "cannot write"),
        ("hydra/launcher=submitit_slurm hydra.launcher.nodes=2", "hydra.launcher.nodes"),
    ],
)
def test_one_bad_combination_stops_the_sweep_before_it_starts(call, workers, words, cause):
    assert cause in call(*SWEEP, *words.split()).refusal
    assert not workers.launched
    assert not list(Path().iterdir())


def test_a_misspelt_key_is_not_reported_once_for_every_job(call):
    done = call(*SWEEP, "workload.sede=range(6)")
    assert "6 of 6 jobs are invalid" in done.refusal
    assert done.err.count("Could not override") == 3


@pytest.mark.parametrize("mode", [[], ["-m"]])
def test_a_setting_that_reaches_no_arm_gets_a_warning(call, mode):
    arms = "arms=[mine]", "+arm.mine.extends=bf16", "+arm.bf16.micro_batch=2", "+arm.mien.micro_batch=4"
    done = call("run", *mode, "--dry-run", *SMALL, *arms)
    (warning,) = (line for line in done.err.splitlines() if line.startswith("Warning"))
    assert (done.status, "arm.mien.micro_batch changes nothing" in warning) == (0, True)


def test_an_arm_that_only_some_jobs_run_may_be_swept(call):
    done = call("run", "-m", "--dry-run", *SMALL, "arms=[eager],[bf16]", "+arm.bf16.micro_batch=1,2")
    assert (done.status, "Warning" in done.err) == (0, False)


@pytest.mark.parametrize(
    ("word", "cause"),
    [
        ("workload.seed=1,2", "'workload.seed=1,2': to sweep these values, use run -m"),
        ("--fresh", "needs -m"),
        ("hydra/launcher=submitit_slurm", "add -m"),
    ],
)
def test_a_single_run_refuses_what_belongs_to_a_sweep(call, word, cause):
    assert cause in call("run", "--dry-run", word).refusal


def test_a_sweep_may_stand_in_the_users_config(call, workers):
    Path("mine/experiment").mkdir(parents=True)
    text = "# @package _global_\ndefaults: [native, _self_]\n\nhydra: {sweeper: {params: {workload.seed: '3,4'}}}\n"
    Path("mine/experiment/grid.yaml").write_bytes(text.replace("\n", "\r\n").encode())
    assert call(*SWEEP, "--config-dir", "mine", "experiment=grid").status == 0
    assert [made.config["workload"]["seed"] for made in receipts()] == [3, 4]


def test_swept_paths_reach_the_terminal_and_not_the_receipts(call, workers):
    for name in ("diary", "letters"):
        Path(f"{name}.txt").write_text(f"{name.upper()}\n")
    done = call(*SWEEP, "data.path=diary.txt,letters.txt")
    assert "data.path=letters.txt" in done.out
    assert [made.sweep.values for made in receipts()] == [{"data.path": f"<private {n}>"} for n in (1, 2)]
    assert "diary" not in receipts()[0].model_dump_json()


def test_a_launcher_that_would_hide_the_gpu_says_so(call):
    words = "run", "-m", "--dry-run", SMALL[1], "hydra/launcher=submitit_local"
    assert "gpus_per_node=1" in call(*words).err
    assert "Warning" not in call(*words, "hydra.launcher.gpus_per_node=1").err
