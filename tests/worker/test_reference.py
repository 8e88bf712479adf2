"""The reference gives plain Transformers' results however little memory it has."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from jobs_in_process import judged, measured, prepared_job
from safetensors.torch import load_file, save_file
from support import small_model, worst_error

from gpu_receipts.experiments.worker import reference
from gpu_receipts.experiments.worker.arithmetic import RepeatedHeads, summed_loss
from gpu_receipts.experiments.worker.messages import SPILL
from gpu_receipts.experiments.worker.meters import Meter
from gpu_receipts.optim import AdamWSettings, Batch
from gpu_receipts.optim.batch import IGNORE

SHAPE = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
STEP = "workload.batch_size=2", "workload.seq_len=16", "protocol.parity_steps=2", "protocol.min_pass_s=0"
SMALL = *(f"model.shape.{key}={size}" for key, size in SHAPE.items()), *STEP


def test_the_fp32_control_counts_the_many_unlikely_tokens_of_a_trained_model():
    """Each is too small to change a running sum that has met a likely one."""
    logits = torch.full((3, 50000), -17.7).index_fill(1, torch.arange(64), 0).requires_grad_()
    logits.data[:, :64] -= torch.arange(64) * 0.05
    targets, wide = torch.tensor([0, IGNORE, 4000]), logits.detach().double().requires_grad_()
    (exact := F.cross_entropy(wide, targets, ignore_index=IGNORE, reduction="sum")).backward()
    (loss := summed_loss("fp32", logits, targets)).backward()
    assert loss.item() == pytest.approx(exact.item(), abs=3e-6)
    torch.testing.assert_close(logits.grad, wide.grad.float(), rtol=2e-6, atol=0)


@pytest.mark.parametrize(
    ("kind", "changes", "control"),
    [("llama", {}, None), ("llama", {}, "fp32"), ("gemma2", {"head_dim": 12, "final_logit_softcapping": 0.5}, None)],
)
def test_recomputed_layers_and_chunked_logits_give_the_same_gradients(kind, changes, control, monkeypatch):
    model, ids = small_model(kind, **changes), torch.randint(211, (3, 20))
    (loss := model(ids, labels=ids).loss).backward()
    expected = {name: parameter.grad for name, parameter in model.named_parameters()}
    monkeypatch.setattr(reference, "REFERENCE_ROOM", 1)
    monkeypatch.setattr(reference, "LEAST_LOGITS", 7)
    rows = []
    model.lm_head.register_forward_hook(lambda module, inputs, logits: rows.append(logits.shape[:2].numel()))
    trainer = reference.Reference(model, AdamWSettings(), control)
    assert worst_error(trainer.gradients(Batch.of(ids)), expected) < 1e-5
    assert float(trainer.step(Batch.of(ids), 0.0)) == pytest.approx(loss.item())
    assert (max(rows), model.is_gradient_checkpointing) == (7, True)


def test_a_control_with_more_room_does_not_recompute_as_the_reference_did(monkeypatch):
    model, batch = small_model(num_hidden_layers=1), Batch.of(torch.randint(211, (1, 8)))
    with monkeypatch.context() as patch:
        patch.setattr(reference, "REFERENCE_ROOM", 1)
        expected = reference.Reference(model, AdamWSettings()).gradients(batch)
    assert 0 < worst_error(reference.Reference(model, AdamWSettings(), "fp32").gradients(batch), expected) < 1e-5


def test_the_fp16_control_scales_its_loss_as_far_as_gradients_stay_finite():
    model, batch = small_model(num_hidden_layers=1), Batch.of(torch.randint(211, (2, 8)))
    model.model.norm.weight.data *= 100  # overflows at the first scale
    for count in (batch.target_count, 2**30):  # and with no scale, these gradients would be zero
        exact, found = (
            reference.Reference(model, AdamWSettings(), control).gradients(replace(batch, target_count=count))
            for control in (None, "fp16")
        )
        assert 1e-5 < worst_error(found, exact) < 0.2


def test_repeated_heads_attend_as_grouped_ones_do():
    query, key, value = torch.randn(1, 6, 5, 8), torch.randn(1, 2, 5, 8), torch.randn(1, 2, 5, 8)
    expected = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
    with RepeatedHeads():
        found = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
    torch.testing.assert_close(found, expected)


def test_a_reference_that_outgrows_the_gpu_says_so_and_starts_afresh(tmp_path, monkeypatch):
    (job, expected), phases, evidence = prepared_job(tmp_path, *SMALL), [], reference._evidence

    def only_on_the_cpu(job, model, control, device):
        if device.type == "cpu":
            return evidence(job, model, control, device)
        job.progress("trying")
        next(model.parameters()).data.zero_()  # a GPU may run out after some steps
        raise torch.OutOfMemoryError

    (tmp_path / SPILL).mkdir()  # as on a host that is short of memory too
    monkeypatch.setattr(reference, "_evidence", only_on_the_cpu)
    monkeypatch.setattr(torch.nn.Module, "to", lambda model, *arguments, **options: model)
    monkeypatch.setattr(reference, "torch_device", lambda name: torch.device("cuda"))
    monkeypatch.setattr(reference, "meter_for", lambda device: Meter())
    assert reference.run_reference(replace(job, progress=phases.append)).reference == expected.reference
    assert "with the weights on the host, as the GPU ran out of memory: trying" in phases
    assert phases[-1] == "on the CPU, as the GPU ran out of memory: control step 2 of 2"


@pytest.mark.gpu
@pytest.mark.parametrize("adapter", ["none", "lora", "qlora"])
def test_weights_that_stay_on_the_host_train_alike(tmp_path, adapter, monkeypatch):
    for package in {"none": [], "lora": ["peft"], "qlora": ["peft", "bitsandbytes"]}[adapter]:
        pytest.importorskip(package, reason="needs the adapters extra")
    job, result = prepared_job(tmp_path, *SMALL, f"adapter={adapter}", "model.shape.hidden_size=64")
    monkeypatch.setattr(reference, "REFERENCE_ROOM", 1)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 0))
    found = reference._evidence(job, job.transformers_model(torch.device("cpu"), None), None, torch.device("cuda"))
    assert [
        check for check in judged(found, job, result, "fp32").failures if "no evidence that step" not in check
    ] == []


def test_a_checkpoint_with_an_output_layer_of_its_own_trains_untied_whatever_its_config_says(tmp_path):
    small_model(tie_word_embeddings=True, num_hidden_layers=1).save_pretrained(folder := tmp_path / "model")
    weights, head = load_file(folder / "model.safetensors"), torch.randn(211, 48) / 10
    save_file(weights | {"lm_head.weight": head}, folder / "model.safetensors", {"format": "pt"})
    job, result = prepared_job(tmp_path, f"model.source={folder}", "model.pretrained=true", "arms=[compact]", *STEP)
    job = replace(job)  # as another worker finds it
    assert torch.equal(job.transformers_model(job.device).lm_head.weight, head)
    assert (job.head, job.spec.tied, measured(job, result).parity.failures) == ("lm_head.weight", False, [])
