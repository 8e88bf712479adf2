"""`gpu-receipts run -m`: check every combination, launch those that have no receipt yet, and rank the results."""

import contextlib
import hashlib
import itertools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.core.utils import JobStatus
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, open_dict

from ..receipts import ranking, table
from ..receipts.privacy import scrub
from ..receipts.schema import Receipt, SweepJob
from ..receipts.store import ReceiptError
from ..receipts.verify import load
from . import environment
from .composing import loader, resolved, short_errors
from .config import Config
from .errors import InputError, first_line
from .families import family, parse_config
from .harness import make_folder, run_experiment, succeeded
from .progress import Progress

MAX_JOBS = 1000


@dataclass(frozen=True)
class Job:
    number: int
    overrides: list[str]
    values: dict[str, str]
    """Of the keys that vary."""
    config: Config[Any]

    @property
    def label(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.values.items())


@dataclass(frozen=True)
class Task:
    """What a launcher calls, here or on a cluster's node. It runs the config that was checked, as plain values."""

    config: dict[str, Any]
    mark: SweepJob

    def __call__(self, composed: DictConfig) -> str | None:
        """Returns why the job broke off, if it did."""
        try:
            run_experiment(parse_config(self.config), sweep=self.mark)
        except Exception as error:
            return first_line(error)
        return None


def sweep(overrides: Sequence[str], config_dir: str | None, dry_run: bool, fresh: bool) -> int:
    progress = Progress()
    with loader(config_dir) as configs:
        whole = configs.load_configuration("config", list(overrides), RunMode.MULTIRUN)
        jobs = _plan(configs, whole, progress)
        name, finished = _resume(jobs, fresh)
        waiting = [job for job in jobs if job.number not in finished]
        if dry_run:
            rows = [[str(j.number), j.label, "finished" if j.number in finished else "to run"] for j in jobs]
            table.show(table.grid(["job", "values", "state"], rows), table.line(f"All {len(jobs)} jobs are valid."))
            return 0
        if finished:
            progress.say(f"{len(finished)} of {len(jobs)} jobs already have a receipt; --fresh measures them again.")
        crashes: dict[int, str] = {}
        try:
            _launch(waiting, name, whole, HydraContext(configs, Callbacks(whole)), crashes, progress)
        except KeyboardInterrupt:
            _summarize(name, jobs, crashes)
            progress.say("Interrupted. The same command, without --fresh, resumes the sweep.")
            raise
    return 0 if _summarize(name, jobs, crashes) else 1


def _plan(configs: Any, whole: DictConfig, progress: Progress) -> list[Job]:
    """Every combination, with its config, model and data checked."""
    if not whole.hydra.sweeper._target_.endswith(".BasicSweeper"):
        raise InputError("hydra/sweeper: a sweep is a grid that is checked before it starts, so only basic is supported")
    stated = [f"{key}={values}" for key, values in (whole.hydra.sweeper.params or {}).items()]
    axes: dict[str, list[str]] = {}
    for override in OverridesParser.create(configs).parse_overrides([*stated, *whole.hydra.overrides.task]):
        key = override.get_key_element()
        if override.is_interval_sweep():
            raise InputError(f"{key}: an interval has no end of values; list them, or use range(start,stop,step)")
        if override.is_sweep_override():
            axes[key] = [f"{key}={v}" for v in itertools.islice(override.sweep_string_iterator(), MAX_JOBS + 1)]
        else:
            axes[key] = [str(override.input_line)]
    if not 1 <= (count := math.prod(map(len, axes.values()))) <= MAX_JOBS:
        raise InputError(f"expected a sweep of 1 to {MAX_JOBS:,} jobs, found {'more' if count else 'none'}")
    jobs, problems = [], []
    with progress.task(f"checking {count} jobs") as report:
        for number, words in enumerate(itertools.product(*axes.values())):
            report(f"job {number}")
            varied = [word for word, axis in zip(words, axes.values(), strict=True) if len(axis) > 1]
            try:
                with short_errors():
                    config = _compose(configs, whole, words, number)
                family(config.family).bench(config)
            except InputError as error:
                problems.append((f"job {number} ({' '.join(varied)})", str(error)))
                continue
            values = {key.lstrip("+"): value for key, _, value in (word.partition("=") for word in varied)}
            jobs.append(Job(number, list(words), values, config))
    if problems:
        for where, problem in problems[1:]:
            if problem != problems[0][1]:
                progress.say(f"{where}: {problem}")
        raise InputError(f"{len(problems)} of {count} jobs are invalid, so none ran. {': '.join(problems[0])}")
    return jobs


def _compose(configs: Any, whole: DictConfig, overrides: Sequence[str], number: int) -> Config[Any]:
    composed = configs.load_sweep_config(whole, list(overrides))
    composed.hydra.job.num = number
    HydraConfig.instance().set_config(composed)  # for ${hydra:...}
    return parse_config(resolved(composed))


def _resume(jobs: list[Job], fresh: bool) -> tuple[str, dict[int, Receipt]]:
    """The sweep's id and its finished jobs. The id follows from the configs and the software, and counts attempts."""
    plan = [job.config.model_dump(mode="json", exclude={"out", "tracker"}) for job in jobs]
    identity = json.dumps([plan, [_stamps(job.config) for job in jobs], environment.packages()], sort_keys=True)
    stem = f"sweep-{hashlib.sha256(identity.encode()).hexdigest()[:10]}-"
    folders = (folder for out in _outs(jobs) for folder in (out / "sweeps").glob(f"{stem}*"))
    attempts = [int(number) for folder in folders if (number := folder.name.removeprefix(stem)).isdecimal()]
    name = f"{stem}{max(max(attempts, default=0) + fresh, 1)}"
    return name, _receipts(name, jobs)


def _stamps(config: Config[Any]) -> list[tuple[int, int]]:
    """The size and age of the config's files: a job on data that has changed since is another job."""
    found = [path.stat() for path in _files(config) if path.exists()]
    return [(status.st_size, status.st_mtime_ns) for status in found]


def _files(config: Any) -> list[Path]:
    names = config.inputs.values() if config.family == "command" else [config.data.path, config.model.source]
    return [Path(name).expanduser() for name in names if name]


def _outs(jobs: list[Job]) -> list[Path]:
    return [Path(out).expanduser() for out in dict.fromkeys(job.config.out for job in jobs)]


def _receipts(name: str, jobs: list[Job]) -> dict[int, Receipt]:
    """The complete receipt of each job that has one. The receipts are the only record of what is finished."""
    found = {}
    for path in sorted(path for out in _outs(jobs) for path in out.glob("*.json")):
        with contextlib.suppress(OSError, ReceiptError):
            if name.encode() in path.read_bytes():
                receipt = load(path)
                if receipt.complete and receipt.sweep and receipt.sweep.id == name:
                    found[receipt.sweep.job] = receipt
    return found


def _launch(
    jobs: list[Job], name: str, whole: DictConfig, context: HydraContext, crashes: dict[int, str], progress: Progress
) -> None:
    """Each job is a launch of its own: a launcher gives up on a whole batch when one of its jobs dies."""
    if not jobs:
        return
    folder = _outs(jobs)[0] / "sweeps" / name
    try:
        make_folder(folder.parents[1])
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"out: cannot write to {folder}: {error.strerror}") from None
    with open_dict(whole):
        whole.hydra.sweep.dir = str(folder.resolve()).replace("${", r"\${")

    def prepared(job: Job) -> tuple[Job, Any]:
        mark = SweepJob(id=name, job=job.number, values=_shareable(job))
        task = Task(job.config.model_dump(mode="json"), mark)
        return job, Plugins.instance().instantiate_launcher(context, task, whole)

    def launch(job: Job, launcher: Any) -> None:
        progress.say(f"Job {job.number}: {job.label}")
        try:
            (result,) = launcher.launch([job.overrides], initial_job_idx=job.number)
            crash = result.return_value if result.status == JobStatus.COMPLETED else "it failed"
        except Exception as error:
            crash = f"{first_line(error)} Its logs are in {folder}"
        if crash:
            crashes[job.number] = crash

    # Only a cluster has a device for each job. Anywhere else jobs take turns, in this thread, where Ctrl-C arrives.
    if (width := min(whole.hydra.launcher.get("array_parallelism", 1), len(jobs))) > 1:
        with ThreadPool(width) as pool:
            pool.starmap(launch, list(map(prepared, jobs)), chunksize=1)
    else:
        for job in jobs:
            launch(*prepared(job))


def _shareable(job: Job) -> dict[str, str]:
    """A value goes into the receipt only as the stored config has it, which leaves out paths and credentials."""
    stored, values = job.config.stored(), {}
    for key, value in job.values.items():
        kept: Any = stored
        for part in key.replace("every_arm.", f"arm.{job.config.arms[0]}.").split("."):
            kept = kept.get(part) if isinstance(kept, dict) else kept
        hidden = key == "out" or key.startswith("tracker.") or any(m in str(kept) for m in ("<path>", "<secret>"))
        values[key] = "<private>" if hidden and not isinstance(stored.get(key), dict) else scrub(value)
    return values


def _summarize(name: str, jobs: list[Job], crashes: dict[int, str]) -> bool:
    """Print the table. Returns whether every job ended well."""
    receipts = dict(sorted(_receipts(name, jobs).items()))
    for job in jobs:  # this terminal may show the paths that a receipt may not
        if (receipt := receipts.get(job.number)) and receipt.sweep:
            receipt.sweep.values = job.values
    rankings = ranking.rank(receipts.values())
    missing = [job for job in jobs if job.number not in receipts]
    blocks = [[[str(at), *row] for row in one.rows()] for at, one in enumerate(rankings, 1)]
    blocks.append([["", str(j.number), j.label, "", "", "crashed" if j.number in crashes else "not run"] for j in missing])
    rows = [row for block in blocks if block for row in [[], *block]][1:]
    headings = ["workload", *ranking.headings(list(receipts.values()))]
    lines = [f"Workload {at}. {one.outcome()}" for at, one in enumerate(rankings, 1)]
    lines += [f"Job {job.number} crashed: {crashes[job.number]}" for job in missing if job.number in crashes]
    for number, receipt in receipts.items():
        failed = [arm for arm in receipt.arms if arm.status not in ("ok", "unsupported")]
        lines += [f"Job {number}, {arm.name}: {arm.reason}" for arm in failed]
        lines += [f"Warning, job {number}: {warning}" for warning in table.warnings(receipt)]
    lines.append(f"Receipts: {', '.join(map(str, _outs(jobs)))}")
    table.show("", table.line(name, "bold"), table.grid(headings, rows, headings[4:5]), "", *map(table.line, lines))
    return not missing and all(map(succeeded, receipts.values()))
