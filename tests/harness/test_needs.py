"""What a run needs, told before anything is loaded."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpu_receipts.experiments.config.errors import InputError
from gpu_receipts.experiments.families import bench_for, compose
from gpu_receipts.experiments.harness import needs
from gpu_receipts.experiments.native.footprint import footprint
from gpu_receipts.experiments.native.settings import NativeConfig
from gpu_receipts.experiments.workload import models
from gpu_receipts.experiments.workload.sizes import Sizes
from gpu_receipts.receipts import store

GIB = 2**30


@pytest.mark.parametrize(
    ("model", "rows", "arm", "gib"),  # peaks on an H100, at 2,048 tokens a row
    [
        ("smollm2-135m", 8, "eager", 66.25),
        ("smollm2-135m", 8, "bf16", 24.86),
        ("smollm2-135m", 16, "tuned", 13.82),
        ("llama-1b", 4, "tuned", 28.18),
        ("llama-1b", 4, "hf-compile", 29.95),
        ("llama-1b", 4, "hf-liger", 29.66),
        ("smollm2-135m", 2, "zero-offload", 3.07),
    ],
)
def test_an_arms_estimate_is_within_a_fifth_of_its_measured_peak(model, rows, arm, gib):
    config = compose([f"model={model}", f"workload.batch_size={rows}", "workload.seq_len=2048", f"arms=[{arm}]"])
    assert footprint(config, arm, Sizes.of_shape(config.model.shape), True).device == pytest.approx(gib * GIB, rel=0.2)


@pytest.mark.parametrize("name", ["lora-1b-4x2048", "lora-1b-2x512", "lora-1b-6gib", "qlora-3b-6gib", "full-1b-6gib"])
def test_the_estimates_for_fine_tuning_are_within_a_fifth_of_their_receipts(name):
    receipt = store.read(Path(__file__).parents[2] / f"receipts/measured/tuning-{name}.json")
    config = NativeConfig.model_validate(receipt.config)
    sizes = Sizes.of_shape(config.model.shape)
    sizes = replace(sizes, trained=receipt.model.trained_parameters, adapter=True) if config.adapter else sizes
    estimates = {arm: footprint(config, arm, sizes, True, 79 * GIB).device for arm in config.arms}
    assert estimates == pytest.approx({arm.name: arm.peak_memory_bytes for arm in receipt.arms}, rel=0.2)


@pytest.mark.parametrize("name", ["gpt2-16x1024", "gemma3-4x2048", "qwen3-4x2048"])
def test_the_estimates_for_other_architectures_are_within_a_fifth_of_their_receipts(name):
    receipt = store.read(Path(__file__).parents[2] / f"receipts/measured/native-{name}.json")
    config = NativeConfig.model_validate(receipt.config)
    sizes = Sizes.of_shape(config.model.shape)
    estimates = {arm: footprint(config, arm, sizes, True, 79 * GIB).device for arm in config.arms}
    assert estimates == pytest.approx({arm.name: arm.peak_memory_bytes for arm in receipt.arms}, rel=0.2)


@pytest.mark.parametrize("preset", ["tiny", "gpt2"])
def test_a_presets_sizes_are_those_of_the_model_that_is_built(preset):
    config = compose([f"model={preset}", "model.shape.num_hidden_layers=2"]).model
    built, told = Sizes.of_model(models.outline(models.describe(config, 128))), Sizes.of_shape(config.shape)
    assert vars(told) == pytest.approx(vars(built), rel=0.15)


def preview(monkeypatch, *overrides, host=1000, disk=1000, gpu=None):
    monkeypatch.setattr(needs, "free_memory", lambda: host * GIB)
    monkeypatch.setattr(needs, "free_disk", lambda: disk * GIB)
    monkeypatch.setattr(needs.nvidia, "visible", lambda: [SimpleNamespace(uuid="a")] if gpu else [])
    monkeypatch.setattr(needs.nvidia, "free_bytes", lambda uuid, otherwise: gpu * GIB)
    return " ".join(bench_for(compose(["model=llama-1b", "data.max_tokens=64", *overrides])).preview())


def test_a_host_that_is_short_of_memory_gets_the_references_moments_on_disk(monkeypatch):
    assert "4.6 GiB of scratch disk" in preview(monkeypatch, "arms=[tuned]", gpu=6)
    assert "13.8 GiB of scratch disk" in preview(monkeypatch, "arms=[tuned]", "+arm.tuned.update=muon", gpu=20, host=16)


def test_what_tuned_offloads_to_fit_the_gpu_counts_on_the_host(monkeypatch):
    assert "GPU memory: tuned 5.0 GiB" in preview(monkeypatch, "arms=[tuned]", gpu=6)
    with pytest.raises(InputError, match=r"the leanest, tuned, needs 24\.8 GiB of host memory"):
        preview(monkeypatch, "arms=[tuned]", gpu=6, host=16)


@pytest.mark.parametrize(
    ("machine", "cause"),
    [
        ({"disk": 4}, "has only 4.0 GiB free; set TMPDIR"),
        ({"host": 8, "gpu": 6}, "the reference needs .* GiB of host memory, and 8.0 GiB are free; try adapter=lora"),
    ],
)
def test_what_cannot_fit_is_refused(monkeypatch, machine, cause):
    with pytest.raises(InputError, match=cause):
        preview(monkeypatch, **machine)


def test_a_run_is_refused_only_where_no_arm_can_fit(monkeypatch):
    def told(**arms):
        known = {name: needs.Footprint(usual * GIB, least * GIB) for name, (usual, least) in arms.items()}
        found = needs.Needs(config, Sizes.of_shape(config.model.shape), known, 80 * GIB, 2, 0)
        found.require()
        return found.lines()[1]

    config = compose(["memory_limit_gib=6"])
    assert told(eager=(30, 30), tuned=(20, 3)).endswith("eager 30.0 GiB (too much), tuned 6.0 GiB.")
    with pytest.raises(InputError, match=r"the leanest, tuned, needs 9\.0 GiB of GPU memory, and may have 6\.0 GiB"):
        told(eager=(30, 30), tuned=(20, 9))
