"""Every kernel against torch in float64, on awkward shapes, as a plain port and in its CPU and GPU forms."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from opencl.rig import Rig, device

from gpu_receipts.optim.layers import rotate
from gpu_receipts.optim.opencl.ops import Attention
from gpu_receipts.optim.opencl.tiles import Heads, Product, default_tuning

every_form = pytest.mark.parametrize("kernels", ["plain", "cpu", "gpu"])
_generator = torch.Generator()
few = settings(max_examples=10)
widths = st.integers(0, 70).map(lambda n: 2 * n + 1) | st.integers(1, 9).map(lambda n: 16 * n)


def randn(*shape):
    return torch.randn(*shape, generator=_generator)


@pytest.fixture(autouse=True)
def _seeded():
    _generator.manual_seed(0)


def exact(*tensors):
    return [x.double().requires_grad_() for x in tensors]


def assert_close(found, expected, tolerance=1e-5):
    expected = expected.detach().reshape(found.shape)
    assert float((found - expected).abs().max()) <= tolerance * max(float(expected.abs().max()), 1.0)


@every_form
@pytest.mark.parametrize(("a_t", "b_t"), [(False, False), (False, True), (True, False)])
@few
@given(m=widths, n=widths, k=widths, parts=st.sampled_from([1, 3]), addend=st.sampled_from(["none", "bias", "c"]))
@example(m=1, n=1, k=1, parts=1, addend="none")
@example(m=531, n=273, k=529, parts=1, addend="c")
@example(m=80, n=48, k=1040, parts=3, addend="bias")
def test_matmul(kernels, a_t, b_t, m, n, k, parts, addend):
    rig, problem = Rig(kernels), Product(m, n, k, a_t, b_t)
    if kernels != "plain":
        rig.ops.tuning = replace(rig.ops.tuning, tuned={problem: replace(rig.ops.tuning.matmul(problem), parts=parts)})
    a, b, start = randn(m, k), randn(k, n), randn(1 if addend == "bias" else m, n)
    c = rig.put(start) if addend == "c" else rig.blank(m, n)
    added = rig.put(start).repeated(m) if addend == "bias" else c if addend == "c" else None
    rig.run(rig.ops.matmul(rig.put(a.T if a_t else a), rig.put(b.T if b_t else b), c, a_t, b_t, added))
    assert_close(rig.get(c), a.double() @ b.double() + (0 if addend == "none" else start))


def test_the_six_rows_of_an_avx2_tile_are_packed_on_any_cpu():
    chosen = device("cpu")
    rig, a, b = Rig("cpu", chosen, default_tuning(replace(chosen, vector_width=8))), randn(107, 300), randn(300, 35)
    rig.run(rig.ops.matmul(rig.put(a.T), rig.put(b), c := rig.blank(107, 35), a_t=True))
    assert rig.ops.tuning.matmul(Product(107, 35, 300, a_t=True)).item_m == 6
    assert_close(rig.get(c), a.double() @ b.double())


def test_matmul_names_shapes_that_do_not_agree():
    rig = Rig("plain")
    with pytest.raises(ValueError, match=r"cannot multiply \[2, 3\] by \[4, 5\] into \[2, 5\]"):
        rig.ops.matmul(rig.blank(2, 3), rig.blank(4, 5), rig.blank(2, 5))


@every_form
@few
@given(
    sequences=st.integers(1, 2),
    length=st.integers(1, 150),
    heads=st.sampled_from([(1, 1), (3, 1), (4, 2)]),
    head_dim=st.sampled_from([10, 32]),
    starts=st.sets(st.integers(0, 149), max_size=4),
    spread=st.sampled_from([1, 6]),
)
@example(sequences=2, length=1, heads=(3, 1), head_dim=10, starts=set(), spread=1)
@example(sequences=1, length=149, heads=(4, 2), head_dim=32, starts={1, 31, 32, 130}, spread=6)
def test_attention(kernels, sequences, length, heads, head_dim, starts, spread):
    rig, shape, index = Rig(kernels), Heads(sequences, length, *heads, head_dim), torch.arange(length)
    first = torch.stack(
        [(index * torch.isin(index + s, torch.tensor([*starts, 0]))).cummax(0).values for s in range(sequences)]
    )
    q, k, v, d_out = (randn(sequences * length, count * head_dim) for count in (heads[0], heads[1], heads[1], heads[0]))
    q = q * spread
    inputs, results = [rig.put(x) for x in (q, k, v)], [rig.blank(*x.shape) for x in (d_out, q, k, v)]
    saved = rig.blank(*rig.ops.attention_saves(shape))
    call = Attention(shape, rig.put((index - first).flatten()), *inputs, results[0], saved)
    rig.run(rig.ops.attention(call), rig.ops.attention_backward(call, rig.put(d_out), *results[1:]))

    leaves = exact(q, k, v)
    visible = ((index <= index[:, None]) & (index >= first[:, :, None])).unsqueeze(1)
    split = [x.view(sequences, length, -1, head_dim).transpose(1, 2) for x in leaves]
    out = F.scaled_dot_product_attention(*split, visible, enable_gqa=True).transpose(1, 2).reshape(q.shape)
    for view, expected in zip(results, (out, *torch.autograd.grad(out, leaves, d_out.double())), strict=True):
        assert_close(rig.get(view), expected, 3e-5)


@every_form
@few
@given(rows=st.integers(1, 90), width=widths, per_row=st.integers(1, 3), adds=st.booleans())
def test_norm(kernels, rows, width, per_row, adds):
    rig, (x, d_y, d_x), (weight, d_weight) = Rig(kernels), randn(3, rows, per_row * width), randn(2, width)
    inputs, y, scales = (rig.put(x), rig.put(weight)), rig.blank(*x.shape), rig.blank(1, rows * per_row)
    d_y_view, d_weight_view = rig.put(d_y), rig.put(d_weight)
    d_x_view = rig.put(d_x) if adds else d_y_view
    rig.run(
        rig.ops.norm(*inputs, 1e-2, y, scales),
        rig.ops.norm_backward(*inputs, scales, d_y_view, d_x_view, adds, d_weight_view, adds),
    )
    leaves = exact(x, weight)
    expected = F.rms_norm(leaves[0].view(rows, per_row, width), (width,), leaves[1], 1e-2).flatten(1)
    to_x, to_weight = torch.autograd.grad(expected, leaves, d_y.double())
    assert_close(rig.get(y), expected)
    assert_close(rig.get(d_x_view), to_x + adds * d_x)
    assert_close(rig.get(d_weight_view), to_weight + adds * d_weight)


def run_loss(rig, logits, targets, share):
    """Rows are padded to whole vectors, as the step pads them, with values that would swamp the softmax."""
    vocab = logits.shape[1]
    view, losses = rig.put(F.pad(logits, (0, -vocab % 16), value=99.0)).col_range(0, vocab), rig.blank(1, len(logits))
    rig.run(rig.ops.cross_entropy(view, rig.put(targets), rig.put(torch.tensor([share])), losses))
    return rig.get(losses)[0], rig.get(view)


@every_form
@few
@given(
    vocab=st.integers(2, 700),
    picks=st.lists(st.none() | st.integers(-3, 700), min_size=1, max_size=9),
    spread=st.sampled_from([1, 40]),
)
@example(vocab=7, picks=[None, 2, None, 5], spread=1)
@example(vocab=35, picks=[None, None], spread=1)
def test_cross_entropy(kernels, vocab, picks, spread):
    logits, targets = randn(len(picks), vocab) * spread, torch.tensor([-100 if p is None else p % vocab for p in picks])
    losses, gradient = run_loss(Rig(kernels), logits, targets, 0.5)
    expected = 0.5 * F.cross_entropy(leaf := exact(logits)[0], targets, reduction="none")
    assert_close(losses, expected)
    assert_close(gradient, torch.autograd.grad(expected.sum(), leaf)[0])


@every_form
def test_padding_stays_out_of_the_softmax(kernels):
    losses, _ = run_loss(Rig(kernels), torch.full((2, 50_257), -20.0), torch.tensor([0, 50_256]), 1.0)
    assert losses.tolist() == pytest.approx([10.8249, 10.8249], abs=1e-4)


@every_form
def test_a_nan_logit_gives_a_nan_loss(kernels):
    logits = randn(2, 40).index_put((torch.tensor(0), torch.tensor(5)), torch.tensor(math.nan))
    losses, _ = run_loss(Rig(kernels), logits, torch.tensor([1, 1]), 1.0)
    assert losses.isnan().tolist() == [True, False]


@every_form
@few
@given(rows=st.integers(1, 40), width=widths, spread=st.sampled_from([1, 100]))
def test_swiglu(kernels, rows, width, spread):
    rig, gate_up, d_y = Rig(kernels), randn(rows, 2 * width) * spread, randn(rows, width)
    view, y = rig.put(gate_up), rig.blank(rows, width)
    rig.run(rig.ops.swiglu(view, y), rig.ops.swiglu_backward(rig.put(d_y), view))
    gate, up = (leaf := exact(gate_up)[0]).chunk(2, dim=1)
    assert_close(rig.get(y), expected := F.silu(gate) * up)
    assert_close(rig.get(view), torch.autograd.grad(expected, leaf, d_y.double())[0])


@every_form
@few
@given(rows=st.integers(1, 40), heads=st.integers(1, 3), pairs=st.sampled_from([1, 5, 16]), backward=st.booleans())
def test_rope(kernels, rows, heads, pairs, backward):
    rig, x, angles, positions = (
        Rig(kernels),
        randn(rows, heads * 2 * pairs),
        randn(7, pairs),
        torch.arange(rows) * 3 % 7,
    )
    view = rig.put(x)
    rig.run(rig.ops.rope(view, rig.put(positions), rig.put(angles.cos()), rig.put(angles.sin()), backward))
    turned = rotate(x.requires_grad_().view(rows, heads, -1), angles.cos()[positions], angles.sin()[positions])
    assert_close(rig.get(view), torch.autograd.grad(turned, x, x.view(turned.shape))[0] if backward else turned)


@every_form
@few
@given(ids=st.lists(st.integers(0, 5), min_size=1, max_size=60), width=widths, pad_id=st.sampled_from([None, 0, 4, -1]))
def test_embedding(kernels, ids, width, pad_id):
    rig, ids, (table, before), d_x = Rig(kernels), torch.tensor(ids), randn(2, 6, width), randn(len(ids), width)
    x, d_table, order = rig.blank(*d_x.shape), rig.put(before), rig.put(ids.argsort(stable=True))
    rig.run(
        rig.ops.embed(rig.put(ids), rig.put(table), x),
        rig.ops.embed_backward(rig.put(ids), order, pad_id, rig.put(d_x), d_table),
    )
    expected = F.embedding(ids, leaf := exact(table)[0], pad_id)
    assert torch.equal(rig.get(x), expected.float())
    assert_close(rig.get(d_table), before + torch.autograd.grad(expected, leaf, d_x.double())[0])


@every_form
@few
@given(rows=st.integers(1, 200), width=widths, adds=st.booleans())
def test_sums(kernels, rows, width, adds):
    rig, x, bias = Rig(kernels), randn(rows, width), randn(1, width)
    view, sums, cleared = rig.put(x), rig.put(bias), rig.blank(rows, width)
    rig.run(rig.ops.add(sums.repeated(rows), view), rig.ops.column_sums(view, sums, adds), rig.ops.clear(cleared))
    assert_close(rig.get(sums), (x.double() + bias).sum(0) + adds * bias)
    assert not rig.get(cleared).any()


@every_form
@pytest.mark.parametrize(("second", "limit", "expected"), [(4.0, 1.0, 0.2), (4.0, 6.0, 1.0), (math.nan, 1.0, math.nan)])
def test_clipping_takes_one_norm_over_all_slabs(kernels, second, limit, expected):
    rig, slabs = Rig(kernels), [randn(70, 48), randn(3, 48)]
    views, clip = [rig.put(x / x.norm() * norm) for x, norm in zip(slabs, (3.0, second), strict=True)], rig.blank(1, 1)
    rig.run(rig.ops.clip_factor(views, limit, clip))
    assert float(rig.get(clip)) == pytest.approx(expected, rel=1e-5, nan_ok=True)


@pytest.mark.parametrize("limit", [64, 256])
def test_launches_keep_to_the_work_group_limit(limit):
    chosen = device().within(work_group=limit)
    rig, (x, y) = Rig("gpu", chosen, default_tuning(chosen, "gpu")), randn(2, 1, 1000)
    view = rig.put(x)
    rig.run(operation := rig.ops.add(rig.put(y), view))
    assert math.prod(operation[0].group_size) == limit
    assert torch.equal(rig.get(view), x + y)
