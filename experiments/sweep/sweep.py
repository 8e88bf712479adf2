"""`gpu-receipts run -m`: check every combination, launch those that have no receipt yet, and rank the results."""

from collections.abc import Sequence

from hydra.types import RunMode

from ...receipts import ranking, table
from ..config.composing import loader
from ..harness.experiment import succeeded
from ..harness.progress import Progress
from .launch import Conduct, check_launcher, launch, on_a_cluster
from .plan import Job, outs, plan
from .resume import finished, sweep_id


def sweep(overrides: Sequence[str], config_dir: str | None, dry_run: bool, fresh: bool, conduct: Conduct) -> int:
    progress = Progress()
    with loader(config_dir) as configs:
        whole = configs.load_configuration("config", list(overrides), RunMode.MULTIRUN)
        jobs = plan(configs, whole, progress)
        check_launcher(whole, jobs, progress)
        name = sweep_id(jobs, fresh)
        done = finished(name, outs(jobs))
        if dry_run:
            rows = [[str(job.number), job.label, "finished" if job.number in done else "to run"] for job in jobs]
            table.show(table.grid(["job", "values", "state"], rows), table.line("Every job is valid."))
            return 0
        if done:
            progress.say(f"{len(done)} of {len(jobs)} jobs already have a receipt; --fresh measures them again.")
        crashes: dict[int, str] = {}
        try:
            if waiting := [job for job in jobs if job.number not in done]:
                launch(waiting, name, configs, whole, crashes, progress, conduct)
        except KeyboardInterrupt:
            _summarize(name, jobs, crashes)
            queue = " Jobs that Slurm already has go on." * on_a_cluster(whole)
            progress.say(f"Interrupted. The same command, without --fresh, resumes the sweep.{queue}")
            raise
    return 0 if _summarize(name, jobs, crashes) else 1


def _summarize(name: str, jobs: Sequence[Job], crashes: dict[int, str]) -> bool:
    """Print the table. Returns whether every job ended well."""
    receipts = finished(name, outs(jobs))
    for job in jobs:  # this terminal may show the paths that a receipt may not
        if (receipt := receipts.get(job.number)) and receipt.sweep:
            receipt.sweep.values = job.values
    rankings = ranking.rank(receipts.values())
    missing = {job.number: job for job in jobs if job.number not in receipts}
    blocks = [[[str(at), *row] for row in one.rows()] for at, one in enumerate(rankings, 1)]
    fates = {number: "crashed" if number in crashes else "not run" for number in missing}
    blocks.append([["", str(number), job.label, "", "", fates[number]] for number, job in missing.items()])
    apart = len(rankings) > 1  # with one workload, its column says nothing
    rows = [row[not apart :] for block in blocks if block for row in [[], *block]][1:]
    headings = ["workload"] * apart + ranking.headings(list(receipts.values()))
    lines = [f"Workload {at}. " * apart + one.outcome() for at, one in enumerate(rankings, 1)]
    lines += [f"Job {number} crashed: {crashes[number]}" for number in missing if number in crashes]
    for number, receipt in receipts.items():
        lines += [f"Job {number}, {arm.name}: {arm.reason}" for arm in receipt.arms if arm.status != "ok"]
        lines += [f"Warning, job {number}: {warning}" for warning in table.warnings(receipt)]
    lines.append(f"Receipts: {', '.join(map(str, outs(jobs)))}")
    grid = table.grid(headings, rows, right=[headings[-4], headings[-1]])
    table.show("", table.line(name, "bold"), grid, "", *map(table.line, lines))
    return not missing and all(map(succeeded, receipts.values()))
