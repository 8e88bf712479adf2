"""LoRA and QLoRA on the compact model. The reference is PEFT."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from steps import COMPACT, DEVICE, GRAPHED, KERNELS, batches, gpu, train
from support import BEYOND_LLAMA, relative_error, small_model, worst_error

from gpu_receipts.experiments.config.adapter import AdapterConfig
from gpu_receipts.experiments.workload import adapters
from gpu_receipts.optim import StepOptions, TrainStep, Unsupported, frozen, tuned_step
from gpu_receipts.optim.native.kernels import onednn

peft = pytest.importorskip("peft", reason="needs the adapters extra")

ON_A_CPU = replace(COMPACT, kernels=("accumulate", "cpu"), loss="chunked")
LEAN = replace(KERNELS, kernels=(*KERNELS.kernels, "lean", "adapter"))


def lora(base=None, **config):
    config = {"r": 3, "lora_alpha": 7, "target_modules": "all-linear", "init_lora_weights": False} | config
    model = peft.get_peft_model(base or small_model(), peft.LoraConfig(**config))
    for name, parameter in model.named_parameters():
        parameter.data *= 0.2 if "lora_B" in name else 1
    return model.to(DEVICE)


def assert_trains_as_peft(model, options, steps=2):
    reference = TrainStep.from_transformers(deepcopy(model), StepOptions())
    step, stream = TrainStep.from_transformers(model, options), [*batches(True, [(2, 12)] * steps)]
    assert worst_error(step.gradients(stream[0]), reference.gradients(stream[0])) < 1e-5
    assert relative_error(train(step, stream), train(reference, stream)) < 1e-5
    assert worst_error(step.weights(), reference.weights()) < 1e-4
    return step


@pytest.mark.parametrize(
    ("options", "config"),
    [
        (COMPACT, {"target_modules": ["q_proj", "v_proj", "up_proj"]}),
        (replace(ON_A_CPU, micro_batch=1, checkpoint=True), {"target_modules": ["k_proj"], "layers_to_transform": [1]}),
        (ON_A_CPU, {"rank_pattern": {"k_proj": 6}, "alpha_pattern": {"k_proj": 14, "down_proj": 1}}),
        pytest.param(
            replace(ON_A_CPU, kernels=("accumulate", "onednn")),
            {"use_rslora": True},
            marks=pytest.mark.skipif(DEVICE.type != "cpu" or not onednn.available(), reason="needs oneDNN on a CPU"),
        ),
        (replace(LEAN, micro_batch=1), {"r": 20}),
        pytest.param(LEAN, {"r": 48}, marks=gpu),
        pytest.param(GRAPHED, {}, marks=gpu),
    ],
    ids=str,
)
def test_an_adapter_trains_as_in_peft(options, config):
    assert_trains_as_peft(lora(**config), options, 3 if options.graph else 2)


@pytest.mark.parametrize("options", [ON_A_CPU, pytest.param(replace(GRAPHED, optimizer="fused"), marks=gpu)])
def test_an_adapter_trains_the_same_with_its_moments_and_its_layers_inputs_on_the_host(options, monkeypatch):
    monkeypatch.setattr("gpu_receipts.optim.native.support.require_cuda", lambda what, device: None)
    model = lora(small_model(num_hidden_layers=4))
    step = assert_trains_as_peft(model, replace(options, offload=True, checkpoint=True), 3)
    assert {layer for layer, _ in step.network.module.keeping_inputs.__self__._lots} == {0, 1, 2, 3}


@pytest.mark.parametrize("adapter", [True, False])
def test_a_projection_that_also_does_rope_trains_as_a_plain_one(adapter, monkeypatch):
    """Hopper's kernel is left out, and cuBLAS with RoPE's own kernel stands in, as it does where it wins the race."""
    qkv, turned = pytest.importorskip("gpu_receipts.optim.native.kernels.qkv"), []
    monkeypatch.setattr(qkv, "takes", lambda x: True)
    monkeypatch.setattr(qkv, "fastest_tile", lambda *_: turned.append(True) or qkv.APART)
    model = small_model(head_dim=16, num_hidden_layers=1).to(DEVICE)
    options = replace(COMPACT, kernels=("accumulate", "attention"), checkpoint=True)
    assert_trains_as_peft(lora(model) if adapter else model, options, steps=1)
    assert turned


@pytest.mark.parametrize("kind", [*BEYOND_LLAMA, "qwen2", "qwen3"])
def test_an_adapter_on_each_covered_architecture(kind):
    assert_trains_as_peft(lora(small_model(kind, **BEYOND_LLAMA.get(kind, {"head_dim": 16}))), ON_A_CPU, 1)


@pytest.mark.parametrize(
    "options", [ON_A_CPU, pytest.param(replace(GRAPHED, kernels=(*GRAPHED.kernels, "adapter")), marks=gpu)]
)
def test_qlora_trains_as_in_peft_and_keeps_no_widened_weight(options, tmp_path):
    pytest.importorskip("bitsandbytes", reason="needs the adapters extra")
    base = small_model("qwen2", hidden_size=64, intermediate_size=128)
    adapters.write_base(base, AdapterConfig(kind="qlora"), tmp_path, DEVICE)
    base = adapters.read_base(tmp_path, DEVICE, torch.float32)
    for layer in (layer for layer in base.modules() if hasattr(layer, "compute_dtype")):
        layer.support_avx512bf16_for_cpu = True  # as on a CPU where bitsandbytes repacks weights for inference
    step = assert_trains_as_peft(lora(base), options, 3 if options.graph else 2)
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(sorted(x.shape)) or x, lambda x: x):
        step.gradients(next(batches()))
    assert shapes
    assert [64, 256] not in shapes


@pytest.mark.parametrize(
    ("shape", "kind", "block", "nested"),
    [((130, 192), "nf4", 64, True), ((7, 33), "nf4", 64, False), ((48, 128), "fp4", 128, True)],
)
def test_the_kernel_widens_four_bits_as_bitsandbytes_does(shape, kind, block, nested):
    functional = pytest.importorskip("bitsandbytes.functional", reason="needs the adapters extra")
    nf4 = pytest.importorskip("gpu_receipts.optim.native.kernels.nf4", reason="needs Triton")
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    data, state = functional.quantize_4bit(weight, blocksize=block, compress_statistics=nested, quant_type=kind)
    ours, theirs = (torch.zeros(shape[0] + 1, shape[1], device=DEVICE) for _ in range(2))
    nf4.widen(data, state, ours[:-1])
    with torch.compiler.set_stance("force_eager"):  # on a CPU, bitsandbytes compiles itself for each odd shape
        frozen.widen(data, state, theirs[:-1])
    assert relative_error(theirs[:-1], weight) < 0.2
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=0)


def test_the_base_is_held_once_and_the_result_saves_as_an_adapter(tmp_path):
    model = lora(small_model().bfloat16())
    before, batch = deepcopy(model), next(batches())
    for _ in range(2):  # a second step finds the weights merged already
        step = tuned_step(model, (3, 16), precision="bf16")
        base = {name: p for name, p in model.named_parameters() if not p.requires_grad and p.ndim == 2}
        assert all(step.weights()[name].data_ptr() == p.data_ptr() for name, p in base.items())
    assert step.options.model == "compact"
    expected = TrainStep.from_transformers(deepcopy(model), StepOptions()).gradients(batch)
    assert worst_error(step.gradients(batch), expected) < 0.05
    train(step, batches())
    step.copy_to(model).save_pretrained(tmp_path)
    assert all(torch.equal(p, before.get_parameter(name)) and p.dtype == torch.bfloat16 for name, p in base.items())
    loaded = dict(peft.PeftModel.from_pretrained(small_model().bfloat16(), tmp_path).named_parameters())
    assert worst_error(loaded, step.weights()) == 0 < worst_error(loaded, dict(before.named_parameters()))
    model.merge_and_unload().save_pretrained(tmp_path / "merged")


def test_a_state_moves_between_the_two_paths():
    steps = [TrainStep.from_transformers(lora(), options) for options in (StepOptions(), ON_A_CPU, StepOptions())]
    train(steps[0], batches())
    steps[1].load_state_dict(steps[0].state_dict())
    steps[2].load_state_dict(steps[1].state_dict(frozen=False))
    first, *others = (train(step, batches(), 4) for step in steps)
    assert max(relative_error(losses, first) for losses in others) < 1e-5


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"lora_dropout": 0.1}, "lora_dropout"),
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["norm"]}, "is trained"),
        ({"target_modules": ["lm_head"]}, "not the adapter on lm_head"),
        ({"alpha_pattern": {"k_proj": 1}}, "differ in LoRA's scale"),
    ],
)
def test_another_kind_of_adapter_takes_the_general_path(config, cause):
    with pytest.raises(Unsupported, match=cause):
        TrainStep.from_transformers(model := lora(**config), COMPACT)
    step = tuned_step(model, (3, 16), precision="fp32", compile=False)
    assert step.options.model == "transformers"
    assert cause in step.left_out["kernels"]
