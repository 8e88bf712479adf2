"""A PEFT model's LoRA on the compact model: which adapters it covers, how it takes them, and their products."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import Unsupported
from ..frozen import Adapter, Frozen
from ..layers import Matrix
from ..model import Block, Llama
from .general.probe import inside_peft
from .kernels.onednn import OneDnnProducts
from .products import LowRank, Operand, Products, Saved, accumulate, gradient_of, working

Weights = Mapping[str, Tensor] | nn.Module
"""What fills a compact model: tensors under Transformers' names, or a model with an adapter."""
Model = TypeVar("Model", bound=Llama)

LORA_LAYERS = "peft.tuners.lora.layer.Linear", "peft.tuners.lora.bnb.Linear4bit"
BASE_LAYERS = "torch.nn.modules.linear.Linear", "bitsandbytes.nn.modules.Linear4bit"


def has_adapter(model: Any) -> bool:
    return bool(getattr(model, "peft_config", None))


def weights_of(model: Any) -> Weights:
    return model if has_adapter(model) else model.state_dict()


def base_weights(model: Any) -> dict[str, Tensor]:
    """The shapes of a model's frozen weights, under the names that they have without the adapter.

    Raises Unsupported for anything but one plain LoRA on the blocks' projections.
    """
    if len(model.peft_config) > 1:
        raise Unsupported("the compact model takes one adapter, and this model has several")
    base, own = inside_peft(model), set()
    for name, layer in base.named_modules():
        if hasattr(layer, "base_layer"):
            _require_plain_lora(name, layer)
            own |= {*layer.lora_A.parameters(), *layer.lora_B.parameters()}
        elif name.endswith("_proj") and _kind(layer) not in BASE_LAYERS:
            raise Unsupported(f"the compact model lacks {type(layer).__name__}, which {name} is")
    for name, parameter in model.named_parameters():
        if parameter.requires_grad != (parameter in own):
            state = "trained" if parameter.requires_grad else "frozen"
            raise Unsupported(f"the compact model trains LoRA's matrices and nothing else, and {name} is {state}")
    if not own:
        raise Unsupported("the model's adapter has no layer of LoRA")
    shapes = {}
    for name, weight in base.named_parameters():
        quantized = getattr(weight, "quant_state", None)
        if quantized and ("_proj" not in name or getattr(quantized, "packing_format_for_cpu", False)):
            raise Unsupported(f"the compact model cannot read {name} as it is quantized")
        if weight not in own:
            shapes[name.replace(".base_layer", "")] = torch.empty((quantized or weight).shape, device="meta")
    return shapes


def _kind(layer: nn.Module) -> str:
    return f"{type(layer).__module__}.{type(layer).__name__}"


def _require_plain_lora(name: str, layer: Any) -> None:
    if _kind(layer) not in LORA_LAYERS or _kind(layer.base_layer) not in BASE_LAYERS or not name.endswith("_proj"):
        raise Unsupported(f"the compact model takes LoRA on the blocks' projections, not the adapter on {name}")
    lacking = {
        "lora_dropout": any(getattr(dropout, "p", 0) for dropout in layer.lora_dropout.values()),
        "lora_bias": any(b.bias is not None for b in layer.lora_B.values()),
        "variants of LoRA, such as DoRA": getattr(layer, "lora_variant", None),
        "an adapter that is merged or turned off": layer.merged or layer.disable_adapters or not layer.active_adapters,
    }
    if missing := [feature for feature, used in lacking.items() if used]:
        raise Unsupported(f"the compact model lacks {missing[0]}")


def filled(build: Callable[[], Model], weights: Weights, device: torch.device, share: bool = True) -> Model:
    """The model that `build` makes, on the device and with these weights. `share` is as for `Frozen`."""
    if isinstance(weights, Mapping):
        with device:
            model = build()
        model.load(weights)
        return model
    with torch.device("meta"):
        model = build()
    base, names = inside_peft(weights), model.named(lambda tensor: tensor)
    vectors = {tensor._base: name for name, tensor in names.items() if name.endswith("norm.weight")}
    layers: defaultdict[nn.Module, dict[str, tuple[Any, slice]]] = defaultdict(dict)
    for number, block in zip(model.layers, model.blocks, strict=True):
        assert isinstance(block, Block)
        for name, (matrix, rows) in block.projections().items():
            layers[matrix][name.rpartition(".")[2]] = base.get_submodule(f"model.layers.{number}.{name}"), rows
    if model.last:
        layers[model.head] = {"": (base.get_output_embeddings(), slice(None))}
    if model.first:
        layers[model.embedding] = {"": (base.get_input_embeddings(), slice(None))}
    for parts in layers.values():
        _require_alike(parts)
    model.replace({matrix: Frozen(parts, model.dtype, device, share) for matrix, parts in layers.items()})
    for owner in (model, *model.blocks):
        for name, vector in list(owner.named_parameters(recurse=False)):
            values = base.get_parameter(vectors[vector]).detach().to(device, torch.float32)
            setattr(owner, name, nn.Parameter(values, requires_grad=False))
    model.prefix = next(name for name, module in weights.named_modules() if module is base)
    return model


def _require_alike(parts: Mapping[str, tuple[Any, slice]]) -> None:
    layers = [layer for layer, _ in parts.values()]
    scales = {scale for layer in layers for scale in getattr(layer, "scaling", {}).values()}
    if len(scales) > 1 or len({hasattr(layer.weight, "quant_state") for layer in layers}) > 1:
        raise Unsupported(f"the compact model merges {', '.join(parts)}, which differ in LoRA's scale or in their bits")


class AdapterProducts(Products):
    """A frozen layer's two products, each with the adapter's thin one in the same sum, and the adapter's gradients.

    No weight is saved for the backward pass, so one in four bits is widened only while it is used.
    """

    def prepare(self, x: Tensor, matrix: Matrix) -> tuple[Callable[[], Tensor], Saved]:
        low_rank, saved = _thin_factors(x, matrix)
        return lambda: self._sum(x, working(matrix, x.dtype), low_rank, matrix.bias), saved

    def backward(self, dy: Tensor, saved: Sequence[Any], matrix: Matrix) -> Tensor:
        weight, low_rank = self.backward_factors(dy, saved, matrix)
        return self._sum(dy, weight.T, low_rank and (low_rank[0], low_rank[1].T))

    def factors(self, x: Tensor, matrix: Matrix) -> tuple[Tensor, LowRank, Saved]:
        return working(matrix, x.dtype), *_thin_factors(x, matrix)

    def backward_factors(self, dy: Tensor, saved: Sequence[Any], matrix: Matrix) -> tuple[Tensor, LowRank]:
        if (adapter := matrix.adapter) is None:
            return working(matrix, dy.dtype), None
        (x, low, *_), d_low = saved, _scaled(dy, working(adapter.b, dy.dtype), adapter.scale)
        self._aside(partial(self.add_adapter_gradients, adapter, x, low, dy, d_low))
        return working(matrix, dy.dtype), (d_low, working(adapter.a, dy.dtype))

    def add_adapter_gradients(self, adapter: Adapter, x: Tensor, low: Tensor, dy: Tensor, d_low: Tensor) -> None:
        accumulate(adapter.a, Operand(d_low.T), Operand(x.T))
        accumulate(adapter.b, Operand(dy.T), Operand(low.T))
        if adapter.mask is not None:
            gradient_of(adapter.b)[0].mul_(adapter.mask)

    def add_rows(self, vector: Tensor, rows: Tensor) -> None:
        """Norms and biases are frozen."""

    def _sum(self, x: Tensor, weight: Tensor, low_rank: LowRank, bias: Tensor | None = None) -> Tensor:
        if low_rank is None:
            return self.multiply(Operand(x), Operand(weight), bias)
        return F.linear(*low_rank, bias).addmm_(x, weight.T)  # the large product reads the small one's result for free


class OneDnnAdapterProducts(OneDnnProducts, AdapterProducts):
    def _sum(self, x: Tensor, weight: Tensor, low_rank: LowRank, bias: Tensor | None = None) -> Tensor:
        y = self.multiply(Operand(x), Operand(weight), bias)
        return y if low_rank is None else y.addmm_(low_rank[0], low_rank[1].T)


def _thin_factors(x: Tensor, matrix: Matrix) -> tuple[LowRank, Saved]:
    if (adapter := matrix.adapter) is None:
        return None, (None,) * 4
    low = _scaled(x, working(adapter.a, x.dtype).T, adapter.scale)
    return (low, working(adapter.b, x.dtype)), (x, low, None, None)


def _scaled(a: Tensor, b: Tensor, scale: float) -> Tensor:
    return a.new_empty(len(a), b.shape[1]).addmm_(a, b, beta=0, alpha=scale)
