"""The search, on real kernels with made-up timings."""

import itertools
import json
from dataclasses import replace

import pytest
from opencl.rig import ALIGNED, placed, random_batch, random_weights, reference_gradients
from support import worst_error

from gpu_receipts.optim.opencl.driver.runtime import Runtime
from gpu_receipts.optim.opencl.tiled_ops import TiledMatmulOps
from gpu_receipts.optim.opencl.tiles import Heads, Product, Tuning
from gpu_receipts.optim.opencl.trainer import OpenCLTrainer
from gpu_receipts.optim.opencl.tuning import tuner
from gpu_receipts.optim.opencl.tuning.trials import TOLERANCE, Trial, trial_for
from gpu_receipts.optim.opencl.tuning.tuner import cache_path, tune, tune_trainer
from gpu_receipts.optim.race import remembering

PROBLEM = Product(48, 32, 160)


@pytest.fixture
def timed(monkeypatch):
    """Candidates differ only in `parts`, which needs no compile, and 3 parts is the fastest. Lists what was timed."""
    log, candidates, checked = [], Tuning.candidates, Trial.checked

    def only_parts(self, problem):
        default = candidates(self, problem)[0]
        return [replace(default, parts=parts) for parts in (1, 2, 3, 4)] if isinstance(problem, Product) else [default]

    def remember(self, tuning):
        checked(self, tuning)
        return getattr(next(iter(tuning.tuned.values())), "parts", 1)

    monkeypatch.setattr(Tuning, "candidates", only_parts)
    monkeypatch.setattr(Trial, "checked", remember)
    monkeypatch.setattr(Trial, "seconds", lambda self, parts: log.append(parts) or [1.0 + abs(parts - 3)])
    return log


def search(seconds=1000.0, cache=None, problems=(PROBLEM,)):
    chosen, tuning = placed("cpu")
    return tune(Runtime(chosen), tuning, problems, seconds, cache, clock=itertools.count().__next__)


def spoil(monkeypatch, parts):
    """The product drops its last term when it is cut into so many parts."""
    matmul = TiledMatmulOps.matmul

    def wrong(self, a, b, c, *flags):
        operation = matmul(self, a, b, c, *flags)
        if self.tuning.matmul(PROBLEM).parts == parts:
            m, n, k, *rest = operation[0].arguments
            operation[0].arguments = m, n, k - 1, *rest
        return operation

    monkeypatch.setattr(TiledMatmulOps, "matmul", wrong)


def test_the_fastest_candidate_wins(timed):
    found = search()[PROBLEM]
    assert (found.tile.parts, found.seconds, found.default_seconds, found.tried) == (3, 1.0, 3.0, 4)


def test_a_wrong_result_is_never_timed(timed, monkeypatch):
    spoil(monkeypatch, 3)
    found = search()[PROBLEM]
    assert sorted(timed) == [1, 2, 4] and found.tile.parts == 2
    assert ["parts=3" in tile and "expected an error under" in why for tile, why in found.rejected.items()] == [True]


def test_a_wrong_default_is_an_error(timed, monkeypatch):
    spoil(monkeypatch, 1)
    with pytest.raises(ArithmeticError, match="computes matmul NN 48x32x160 wrongly"):
        search()


def test_the_search_stops_at_its_budget_and_takes_the_largest_problem_first(timed):
    assert search(0) == {}
    assert list(search(2, problems=[Product(16, 16, 16), PROBLEM])) == [PROBLEM]
    assert timed == [1]


def test_the_cache_serves_equal_or_smaller_budgets_and_survives_damage(timed, tmp_path):
    first = search(1000, cache := tmp_path / "folder" / "tiles")
    assert search(900, cache) == first and len(timed) == 4
    search(2000, cache)
    assert len(timed) == 8
    for damaged in ("{", "[]", cache.read_text().replace('"item_m": ', '"item_m": -')):
        cache.write_text(damaged)
        assert search(1000, cache) == first


def test_the_cache_is_kept_apart_by_device_driver_and_limits():
    chosen, tuning = placed("cpu")
    others = replace(chosen, name="other"), replace(chosen, driver="other")
    lower = replace(tuning, limits=chosen.within(work_group=8).limits)
    assert len({cache_path(chosen, tuning), cache_path(chosen, lower), *(cache_path(d, tuning) for d in others)}) == 4


def test_a_tuned_trainer_uses_the_findings_and_trains_the_same(timed, monkeypatch, tmp_path):
    monkeypatch.setattr(tuner, "cache_path", lambda *_: tmp_path / "tiles")
    weights, batch = random_weights(ALIGNED), random_batch(ALIGNED, 2, 32)
    trainer = OpenCLTrainer(ALIGNED, weights, device=placed("cpu")[0])
    with remembering(choices := {}):
        findings = tune_trainer(trainer, 2, 32, 1e6)
    trainer = OpenCLTrainer(ALIGNED, weights, device=placed("cpu")[0])
    with remembering(json.loads(json.dumps(choices, sort_keys=True))):
        assert tune_trainer(trainer, 2, 32, 1e6) == {}
    assert list(trainer.tuning.tuned.items()) == [(problem, found.tile) for problem, found in findings.items()]
    assert Heads(2, 32, 4, 2, 32) in findings and (tmp_path / "tiles").exists()
    with trainer.runtime.profile() as log:
        gradients = trainer.gradients(batch)
    names = [name for name, _ in log]
    assert names.count("add_parts") == names.count("matmul") == 27
    assert worst_error(gradients, reference_gradients(ALIGNED, weights, batch)[1]) < 1e-4


def test_a_tuned_tile_also_serves_the_same_layer_with_fewer_tokens():
    tuning = placed("cpu")[1]
    tuned = replace(tuning, tuned={Product(2048, 512, 128): replace(tuning.matmuls[0], k=48, parts=7)})
    found = [
        tuned.matmul(Product(*shape)) for shape in ((2048, 512, 128), (900, 512, 128), (16, 512, 128), (2048, 256, 128))
    ]
    assert [(tile.k == 48, tile.parts) for tile in found] == [(True, 7), (True, 1), (False, 1), (False, 1)]


@pytest.mark.parametrize("problem", [PROBLEM, Heads(1, 40, 4, 2, 32)], ids=str)
def test_a_trial_notices_one_wrong_element_in_any_output(problem):
    chosen, tuning = placed("cpu")
    trial = trial_for(Runtime(chosen), problem)
    for output, wrong in itertools.product(trial.outputs, (0.1, float("nan"))):
        assert min(trial.seconds(trial.checked(tuning), 1, least=0)) > 0
        values = trial.runtime.read(output).copy()
        values[-1, -1] += wrong
        trial.runtime.write(output, values)
        assert not trial.error() < TOLERANCE
