"""Put honest and faulty arms through the parity gate, in this process, and show how near each came to its limits.

python benchmarks/gate_faults.py 'arms=[eager,bf16,tuned]'
python benchmarks/gate_faults.py 'arms=[eager]' protocol=quick --precisions bf16 --faults no_decay mine:build

The config's arms are the honest ones, and each must run in one process. Exits with 1 if any arm is judged wrongly.
"""

import argparse
import gc
import json
import pkgutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import faulty_arms

from gpu_receipts.experiments.families import bench_for, compose
from gpu_receipts.experiments.worker import checks, reference
from gpu_receipts.experiments.worker.job import Job, Subject
from gpu_receipts.experiments.worker.timing import Timer
from gpu_receipts.optim.errors import Unsupported
from gpu_receipts.receipts.evidence import Evidence, Parity, Precision
from gpu_receipts.receipts.gate import format_2
from gpu_receipts.receipts.gate.findings import relative


def examine(job: Job, subject: Subject, judge: Callable[[Parity], Parity], steps: int) -> Parity:
    """As a run does, with `steps` in place of the timed passes."""
    training = checks.Training(job, subject.trainer)
    evidence, _ = checks.before_timing(training, Timer(subject.trainer.synchronize), subject.meter)
    parity = judge(Parity(**dict(evidence), precision=subject.precision))
    if not parity.passed:
        return parity
    for _ in range(steps):
        training()
    return judge(parity.model_copy(update={"after": [checks.after_timing(training, subject.gather)]}))


def nearest(parity: Parity) -> tuple[float, str]:
    """The largest error as a multiple of its limit, and its check."""
    errors = {check: float("inf") if error is None else error for check, error in parity.errors.items()}
    return max((relative(error, parity.limits[check]), check) for check, error in errors.items())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", help="as for gpu-receipts run")
    parser.add_argument("--faults", nargs="*", default=faulty_arms.FAULTS, help="names, or module:function factories")
    parser.add_argument("--honest", nargs="*", default=[], help="more module:function factories, which must pass")
    parser.add_argument("--precisions", nargs="+", default=["fp32", "bf16"], help="of the faults given by name")
    parser.add_argument("--steps", type=int, default=3, help="between the checks before and after timing")
    parser.add_argument("--keep", type=Path, help="write all the evidence to this JSON file")
    arguments = parser.parse_intermixed_args()
    config = compose(arguments.overrides)
    bench = bench_for(config)
    arms = [(name, True, pkgutil.resolve_name(config.arm[name].factory or bench.runner)) for name in config.arms]
    arms += [(name, True, pkgutil.resolve_name(name)) for name in arguments.honest]
    for name in arguments.faults:
        if ":" in name:
            arms.append((name, False, pkgutil.resolve_name(name)))
        else:
            build = partial(faulty_arms.build, fault=name)
            arms += [(f"{name} {one}", False, partial(build, precision=one)) for one in arguments.precisions]
    with tempfile.TemporaryDirectory() as folder:
        bench.write_inputs(Path(folder))
        job = Job(config, config.arms[0], config.arm[config.arms[0]], Path(folder))
        result = reference.run_reference(job)
        controls: dict[Precision, Evidence] = result.controls

        def judge(found: Parity) -> Parity:
            if found.precision not in controls:
                controls[found.precision] = reference.run_control(job, found.precision)
            return format_2.judge(found, result.reference, controls[found.precision], found.precision)

        judged, wrong = {}, 0
        for name, honest, build in arms:
            own = replace(job, name=name, arm=config.arm.get(name, job.arm))
            try:
                parity = judged[name] = examine(own, build(own), judge, arguments.steps)
            except Unsupported as error:
                print(f"{name:34} unsupported: {error}")
                continue
            gc.collect()
            wrong += parity.passed != honest
            verdict = ("passed" if parity.passed else "refused") + " WRONGLY" * (parity.passed != honest)
            share, check = nearest(parity)
            print(f"{name:34} {verdict:8} {share:8.3g} x limit of {check:17}", *parity.failures[:1], flush=True)
            if arguments.keep:
                kept = {"reference": result.reference, "controls": controls, "arms": judged}
                arguments.keep.write_text(json.dumps(kept, default=lambda record: record.model_dump()))
    print(f"{len(judged) - wrong} of {len(judged)} arms were judged rightly")
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
