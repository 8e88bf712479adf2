"""A stage with the CPU's written-out operations, packed weights and grouped gradients, against one with autograd's."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import small_model, worst_error

from gpu_receipts.optim import Batch, ModelSpec
from gpu_receipts.optim.layers import Matrix
from gpu_receipts.optim.native.products import Operand
from gpu_receipts.optim.pipeline.grouped import GroupedProducts
from gpu_receipts.optim.pipeline.stage import PLAIN, Stage, split, tuned_stage_options

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("llama", {"num_key_value_heads": 4, "head_dim": 10}),
        ("qwen2", {"num_key_value_heads": 1}),
        ("qwen3", {"head_dim": 16}),
    ],
)
@pytest.mark.parametrize("shape", [(1, 2), (3, 17)])
def test_gradients_equal_autograd_and_follow_changed_weights(kind, changes, shape):
    spec = ModelSpec.from_config(small_model(kind, **changes).config.to_dict())
    micro_batches = split(Batch.of(torch.randint(spec.vocab, (2 * shape[0], shape[1]))), shape[0], CPU)
    stages = [Stage(spec, range(2), True, True, o) for o in (tuned_stage_options(spec, CPU, shape, "fp32"), PLAIN)]
    for seed in (1, 2):
        weights = small_model(kind, seed, **changes).state_dict()
        for stage in stages:
            stage.model.load(weights).zero_grad()
            stage.feed(micro_batches)
            for micro in micro_batches:
                stage(micro.ids).backward()
        stages[0].grouped.finish()
        found, expected = (stage.model.named(lambda parameter: parameter.grad) for stage in stages)
        assert found.keys() == expected.keys()
        # With two tokens, the one position that has a target attends only to itself: queries and keys have no gradient.
        live = [name for name in expected if expected[name].norm() > 1e-5]
        assert worst_error({name: found[name] for name in live}, {name: expected[name] for name in live}) < 1e-5
        assert all(found[name].norm() < 1e-5 for name in expected if name not in live)


@given(steps=st.lists(st.tuples(st.sampled_from([1, 64, 100, 400]), st.integers(1, 12)), min_size=1, max_size=3))
def test_grouped_gradients_are_the_sum_over_every_micro_batch(steps):
    products, matrices = GroupedProducts(), [Matrix(3, outputs) for outputs in range(1, 8)]
    for rows, count in steps:
        for matrix in matrices:
            matrix.zero_grad()
        x, dy = torch.randn(count, 3, rows), torch.randn(count, 7, rows)
        received = torch.empty(7, rows)  # as in an engine, each micro-batch overwrites the one before
        for micro in range(count):
            received.copy_(dy[micro])
            for matrix in matrices:
                products.add_gradient(matrix, Operand(received[: len(matrix.weight)]), Operand(x[micro]))
        products.finish()
        for matrix in matrices:
            expected = (dy @ x.mT).sum(0)[: len(matrix.weight)]
            torch.testing.assert_close(matrix.weight.grad, expected, rtol=1e-4, atol=1e-3)


def test_the_cpu_switches_refuse_another_precision():
    options = tuned_stage_options(ModelSpec.from_config(small_model().config.to_dict()), CPU, (1, 8), "fp32")
    with pytest.raises(ValueError, match="need precision=fp32"):
        replace(options, precision="bf16")
