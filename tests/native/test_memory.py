"""Offload is exact AdamW, and `tuned` gives up no more than a GPU's memory calls for."""

import itertools
import threading
import weakref
from concurrent.futures import Future
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from steps import COMPACT, DEVICE, KERNELS, batches, gpu, model_of, step_of, train
from support import relative_error, worst_error

from gpu_receipts.experiments.worker.reference import Reference
from gpu_receipts.optim import AdamWSettings, ModelSpec, StepOptions, Unsupported, tuned_step
from gpu_receipts.optim.native import products, support, tuner
from gpu_receipts.optim.native.fitting import graph_fits
from gpu_receipts.optim.native.memory import HEADROOM, PARKING_LAYERS, Memory, like_tuned
from gpu_receipts.optim.native.offload import cores, matrices
from gpu_receipts.optim.native.step import indexed
from gpu_receipts.optim.race import caching, remembering
from gpu_receipts.optim.sizes import Sizes

GIB = 2**30
DIRECT = replace(COMPACT, kernels=("accumulate",), loss="chunked", offload=True)
MIXED = "accumulate", "overlap", "norm", "swiglu", "lean"
ONE_B_SPEC = ModelSpec(128256, 2048, 8192, 16, 32, 8, 64)
ONE_B = Sizes.of_spec(ONE_B_SPEC)
LORA_ONE_B = replace(ONE_B, trained=11 * 10**6, adapter=True)
LORA_THREE_B = replace(Sizes.of_spec(ModelSpec(128256, 3072, 8192, 28, 24, 8, 128)), trained=24 * 10**6, adapter=True)

LORA_SEVEN_B = replace(Sizes.of_spec(ModelSpec(32000, 4096, 11008, 32, 32, 32, 128)), trained=40 * 10**6, adapter=True)

compiled = pytest.mark.skipif(cores.missing() is not None, reason="needs a C compiler")


@pytest.fixture
def anywhere(monkeypatch):
    """On a CPU the pieces go nowhere, and the arithmetic and its order are the same."""
    monkeypatch.setattr(support, "require_cuda", lambda what, device: None)
    monkeypatch.setattr(matrices, "OFFLOAD_PIECE", 1000)


@pytest.mark.parametrize(
    ("options", "changes"),
    [
        (DIRECT, {"attention_bias": True}),
        (replace(DIRECT, micro_batch=1, checkpoint=True), {"tie_word_embeddings": False}),
        (StepOptions(offload=True, micro_batch=2), {}),
        pytest.param(replace(DIRECT, graph=True, checkpoint=True, micro_batch=2), {}, marks=gpu),
        pytest.param(StepOptions(optimizer="fused", offload=True, graph=True), {}, marks=gpu),
        pytest.param(
            replace(KERNELS, optimizer="fused", offload=True, micro_batch=1, kernels=(*KERNELS.kernels, "overlap")),
            {},
            marks=gpu,
        ),
    ],
    ids=str,
)
def test_an_offloaded_step_is_exact_and_resumes_without_offload(options, changes, anywhere):
    step, reference = step_of(options, **changes), Reference(model_of(**changes).to(DEVICE), AdamWSettings())
    first = next(batches())
    expected = {name: x.clone() for name, x in reference.gradients(first).items()}
    assert worst_error(step.gradients(first), expected) < 1e-5
    for trainer in (step, reference):
        trainer.apply(expected, 1e-3)
    assert relative_error(train(step, batches()), train(reference, batches())) < 1e-5
    plain, again = step_of(COMPACT, **changes), step_of(options, **changes)
    plain.load_state_dict(step.state_dict())
    again.load_state_dict(plain.state_dict())
    assert relative_error(train(again, batches(), 4), train(reference, batches(), 4)) < 1e-5


def test_given_gradients_go_to_the_host_memory_that_the_step_has_already(anywhere):
    step, resident = step_of(DIRECT), step_of(COMPACT)
    for trainer in (step, resident):
        trainer.apply(trainer.gradients(next(batches())), 1e-3)  # which are views of that memory
    assert float(step.grad_norm) == pytest.approx(float(resident.grad_norm), rel=1e-5)
    step.optimizer.load_gradients(step.network.named, step.weights())
    assert (matrix := step.network.module.embedding).weight.grad is matrix.gradient


@pytest.mark.parametrize(
    "options",
    [
        DIRECT,
        replace(DIRECT, micro_batch=1, checkpoint=True),
        pytest.param(replace(DIRECT, checkpoint=True, residual="mixed", kernels=MIXED, precision="bf16"), marks=gpu),
        pytest.param(
            replace(DIRECT, checkpoint=True, residual="mixed", kernels=MIXED, precision="bf16", graph=True), marks=gpu
        ),
    ],
    ids=str,
)
def test_in_bf16_the_device_reads_a_copy_that_follows_the_fp32_weights(options, anywhere):
    step, resident = (step_of(replace(options, precision="bf16", offload=away)) for away in (True, False))
    first, rounded = next(batches()), {name: x.bfloat16() for name, x in resident.weights().items()}
    for trainer in (step, resident):  # an offloaded embedding is looked up in its copy
        trainer.reset(rounded)
    assert worst_error(step.gradients(first), resident.gradients(first)) < 2**-8  # a rounding to bf16, at most
    assert relative_error(train(step, batches()), train(resident, batches())) < 2e-3
    assert {(x.dtype, x.device.type) for x in step.weights().values() if x.ndim == 2} == {(torch.float32, "cpu")}
    for matrix in (module for module in step.network.module.modules() if isinstance(module, matrices.Offloaded)):
        assert torch.equal(matrix.near.cpu(), matrix.weight.bfloat16())


@compiled
@pytest.mark.parametrize(("precision", "steps", "limit"), [("fp32", 4, 1e-4), ("fp32", 1, 1e-5), ("bf16", 1, 1e-5)])
@pytest.mark.parametrize("micro_batch", [None, 1])
def test_it_does_not_matter_who_updates_a_piece(precision, steps, limit, micro_batch, anywhere, monkeypatch):
    def trained(who):
        options = replace(DIRECT, precision=precision, micro_batch=micro_batch)
        step, ran = step_of(options, AdamWSettings(max_grad_norm=0.1)), Future()
        ran.set_result(None)
        step.optimizer.no_kernel = "none is wanted" if who == "torch" else step.optimizer.no_kernel
        step.optimizer._pool.submit = lambda work, *queue: (who == "link" or work(*queue), ran)[1]
        with patch.object(cores, "adamw", side_effect=cores.adamw) as kernel:
            train(step, itertools.islice(batches(), steps), 2)
        assert kernel.called == (who == "kernel")
        for matrix in step.optimizer._matrices.values():
            assert torch.equal(matrix.near.cpu(), matrix.weight.to(matrix.near.dtype))
        return step.state_dict()

    by_the_link, *by_the_cores = map(trained, ("link", "kernel", "torch"))
    for state, part in itertools.product(by_the_cores, ("weights", "exp_avg", "exp_avg_sq")):
        assert worst_error(state[part], by_the_link[part]) < limit


@compiled
@given(st.integers(1, 300), st.sampled_from([torch.float32, torch.bfloat16]), st.integers(1, 10**5), st.floats(1, 100))
def test_the_cores_kernel_is_torchs_adamw_and_writes_nothing_else(size, dtype, number, shrink):
    weight, gradient, mean, square = state = torch.randn(4, size + 1, generator=torch.Generator().manual_seed(size))
    square.square_(), gradient.copy_(gradient.to(dtype))
    expected, settings = torch.nn.Parameter(weight.clone()), AdamWSettings(weight_decay=0.3)
    adamw = torch.optim.AdamW([expected], 0.1, settings.betas, settings.eps, settings.weight_decay)
    moments = {"exp_avg": mean.clone(), "exp_avg_sq": square.clone()}
    adamw.state[expected], expected.grad = {"step": torch.tensor(number - 1.0), **moments}, gradient / shrink
    adamw.step()
    past_the_end, rounded = state[:, -1].clone(), gradient.bfloat16()
    parts = weight, rounded if dtype == torch.bfloat16 else gradient, mean, square
    cores.adamw([part[:-1] for part in parts], rounded, number, 0.1, shrink, settings)
    for found, wanted in zip((weight, mean, square), (expected, *moments.values()), strict=True):
        torch.testing.assert_close(found[:-1], wanted[:-1], rtol=1e-5, atol=1e-6)
    assert torch.equal(rounded, torch.cat([weight[:-1], gradient[-1:]]).bfloat16())
    assert torch.equal(state[:, -1], past_the_end)


@compiled
def test_a_gradient_that_is_not_a_number_shows_in_the_rounded_weight():
    parts, rounded = torch.ones(4, 70), torch.ones(70, dtype=torch.bfloat16)
    parts[1].view(torch.int32).fill_(2**31 - 1)  # a GPU's NaN, which rounding by addition would turn into a zero
    cores.adamw(parts, rounded, 1, 0.1, 1.0, AdamWSettings())
    assert rounded.isnan().all()


def test_without_a_c_compiler_tuned_says_so_and_still_trains(anywhere, monkeypatch):
    monkeypatch.setattr(cores, "kernel", cores.kernel.__wrapped__)
    monkeypatch.setenv("CC", "no-such-compiler")
    stated = {"precision": "fp32", "kernels": ("accumulate",), "loss": "chunked", "residual": "fp32"}
    step = tuned_step(model_of(), (3, 16), device=DEVICE, offload=True, **stated)
    assert "no-such-compiler does not build it" in step.left_out["kernel for the host's cores"]
    reference = Reference(model_of().to(DEVICE), AdamWSettings())
    assert relative_error(train(step, batches()), train(reference, batches())) < 1e-5


def test_an_interrupted_update_counts_only_for_the_weights_that_it_reached(anywhere, monkeypatch):
    step, calls, fused = step_of(DIRECT), itertools.count(), torch._fused_adamw_

    def interrupted(*tensors, **settings):
        if threading.current_thread() is threading.main_thread() and next(calls) == 5:  # one that only the link takes
            raise KeyboardInterrupt
        fused(*tensors, **settings)

    monkeypatch.setattr(torch, "_fused_adamw_", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train(step, batches())
    reached = {p: int(square.any()) for p, (_, square) in step.optimizer.moments().items()}
    assert step.optimizer.counts() == reached
    assert {*reached.values()} == {0, 1}


def test_an_error_on_one_of_the_hosts_threads_ends_the_step(anywhere, monkeypatch):
    step, failed = step_of(DIRECT), threading.Event()

    def fail(piece, shrink):
        failed.set()
        raise MemoryError

    monkeypatch.setattr(step.optimizer, "_on_the_host", fail)
    monkeypatch.setattr(step.optimizer, "_on_the_device", lambda piece: failed.wait(10))
    with pytest.raises(MemoryError):
        train(step, batches())
    assert step.steps == 0


def test_a_pass_does_not_fetch_what_an_interrupted_one_left_on_the_host(anywhere):
    step = step_of(replace(DIRECT, checkpoint=True))
    model = step.network.module
    model(torch.zeros(1, 8, dtype=torch.int64, device=DEVICE))
    left = model.keeping_inputs.__self__._latest
    step.gradients(next(batches()))
    assert left
    assert all(parked._near is None for parked in left)


@pytest.mark.parametrize("micro_batch", [None, 1])
def test_an_offloaded_step_goes_without_a_graph_that_does_not_fit(micro_batch, anywhere, monkeypatch):
    sent, settle = set(), matrices.Offloaded.settle

    def trial(run, device, beside):
        assert beside > 0
        with patch.object(matrices.Offloaded, "settle", lambda m, aside: sent.add(m.copy.grad.dtype) or settle(m)):
            run()
        return False

    monkeypatch.setattr(tuner, "tuned_options", lambda *_: replace(DIRECT, precision="bf16", graph=True))
    monkeypatch.setattr(tuner, "graph_fits", trial)
    step = tuned_step(model_of(), (3, 16), device=DEVICE, offload=True, precision="bf16", micro_batch=micro_batch)
    assert (step.options.graph, step.left_out["graph"]) == (False, "the GPU has no room for it")
    assert (torch.float32 in sent) == bool(micro_batch)
    assert all(holder.grad is None for holder in step.optimizer.gradient_holders())
    assert train(step, batches()).isfinite().all()


def test_the_inputs_of_recomputed_blocks_leave_the_device_until_the_backward_pass(anywhere):
    def held(offload):
        model = step_of(replace(DIRECT, checkpoint=True, offload=offload), num_hidden_layers=6).network.module
        streams = []
        model.before_block = lambda block, stream: streams.append(weakref.ref(stream.untyped_storage()))
        hidden = model(torch.zeros(1, 8, dtype=torch.int64, device=DEVICE))
        count = sum(stream() is not None for stream in streams)
        hidden.sum().backward()
        assert not any(stream() for stream in streams)
        return count

    assert held(True) <= PARKING_LAYERS < held(False)


@pytest.mark.parametrize(
    ("sizes", "nf4", "gib", "stated", "expected"),
    [
        (ONE_B, False, 80, {}, {}),
        (ONE_B, False, 6, {}, {"checkpoint": True, "kept_layers": 1, "offload": True}),
        (LORA_ONE_B, False, 6, {}, {"micro_batch": 1}),
        (LORA_ONE_B, False, 6, {"micro_batch": 4}, {"checkpoint": True, "kept_layers": 2}),
        (LORA_ONE_B, False, 6, {"checkpoint": True}, {}),
        (LORA_THREE_B, True, 6, {}, {"micro_batch": 1, "checkpoint": True, "kept_layers": 16}),
        (LORA_SEVEN_B, True, 6, {}, {"micro_batch": 2, "checkpoint": True, "kept_layers": 1, "offload": True}),
        (ONE_B, False, 6, {"offload": False}, {"micro_batch": 1, "checkpoint": True, "kept_layers": 1}),
    ],
)
def test_what_tuned_gives_up_for_four_long_rows(sizes, nf4, gib, stated, expected):
    assert Memory(sizes, (4, 2048), nf4=nf4).savings(like_tuned("bf16"), gib * GIB, stated) == expected


@given(st.integers(1, 24), st.integers(16, 8192), st.floats(1, 90), st.booleans(), st.sampled_from(["bf16", "fp16"]))
def test_the_savings_fit_wherever_any_would(rows, length, gib, compact, precision):
    memory, options = Memory(ONE_B, (rows, length)), like_tuned(precision, compact)
    chosen = replace(options, **memory.savings(options, gib * GIB, {}))
    leanest = replace(options, micro_batch=1, checkpoint=True, offload=precision == "bf16")
    assert rows % (chosen.micro_batch or 1) == 0
    assert memory.peak(chosen) <= max(gib * GIB / HEADROOM, memory.peak(leanest))
    assert chosen == options or HEADROOM * memory.peak(options) > gib * GIB


def test_a_later_round_gives_up_what_the_first_did_and_a_later_run_looks_again(monkeypatch, tmp_path):
    monkeypatch.setattr(support, "holds", lambda *check: True)

    def given_up(gib, choices):
        monkeypatch.setattr(support, "room_on", lambda device: gib * GIB)
        tuning = tuner.Tuner(None, {}, None, torch.device("cuda"), (4, 2048), False, {"precision": "bf16"})
        with remembering(choices), caching(tmp_path / "choices"):
            tuning._fit(ONE_B_SPEC, None)
        return tuning.stated

    choices = {}
    assert given_up(6, choices) == given_up(7, choices) != given_up(7, {})


@pytest.mark.parametrize(
    ("switches", "cause"),
    [
        ({"checkpoint": True, "kept_layers": 2}, "leaves none of the 2 layers"),
        ({"kernels": ("accumulate", "adapter")}, "needs a model with an adapter"),
    ],
)
def test_a_switch_with_nothing_to_act_on_is_unsupported(switches, cause):
    with pytest.raises(Unsupported, match=cause):
        step_of(replace(COMPACT, **switches), num_hidden_layers=2)


def test_recomputation_spares_the_kept_layers_and_the_last_product_of_the_others(monkeypatch):
    widths, multiply = [], products.multiply
    monkeypatch.setattr(products, "multiply", lambda a, b, *rest: widths.append(len(b.data)) or multiply(a, b, *rest))

    def count(**switches):
        widths.clear()
        options = replace(DIRECT, offload=False, kernels=("accumulate", "swiglu"), **switches)
        step_of(options, num_hidden_layers=3).gradients(next(batches(shapes=[(1, 8)])))
        return len(widths)

    assert count(checkpoint=True, kept_layers=1) - count() == 2 * 3  # QKV, the attention's output, gates and ups


@gpu
@pytest.mark.parametrize("path", ["compact", "transformers"])
def test_tuned_offloads_by_itself_on_a_gpu_that_is_too_small(path, monkeypatch):
    monkeypatch.setattr("gpu_receipts.optim.native.memory.OFFLOAD_PIECE", 0)  # they would outweigh so small a model
    monkeypatch.setattr(support, "room_on", lambda device: 0)
    step = tuned_step(model_of(), (3, 16), device=DEVICE, model=path)
    assert step.options.offload
    reference = Reference(model_of().to(DEVICE), AdamWSettings())
    assert relative_error(train(step, batches()), train(reference, batches())) < 2e-3


@gpu
def test_a_graphs_trial_tells_whether_it_fits_under_a_cap():
    def fits(mib):
        return graph_fits(lambda: torch.ones(mib * 2**20, dtype=torch.uint8, device=DEVICE)[0].clone(), indexed(DEVICE))

    support.release_memory()
    total = torch.cuda.get_device_properties(DEVICE).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**28) / total)
    try:
        assert (fits(128), fits(512)) == (True, False)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
