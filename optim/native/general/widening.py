"""Trained weights are fp32, also in a model that was loaded in 16 bits."""

from collections.abc import Callable
from functools import wraps
from types import MethodType
from typing import Any

import torch

from .probe import inside_peft

HALVES = torch.bfloat16, torch.float16


def widen_trained(model: Any) -> None:
    """Where frozen weights stay in 16 bits beside them, the model runs under autocast from then on, as it must to
    evaluate and to generate. LoRA's layers need none, as they cast their own inputs."""
    widened = {name: p for name, p in model.named_parameters() if p.requires_grad and p.dtype in HALVES}
    for weight in widened.values():
        weight.data = weight.data.float()
    inner, clash = inside_peft(model), any("lora_" not in name for name in widened)
    if clash and "forward" not in vars(inner) and any(weight.dtype in HALVES for weight in model.parameters()):
        inner.forward = MethodType(_under_autocast(type(inner).forward), inner)  # a deep copy binds a method anew


def widen_for(model: Any, dtype: torch.dtype) -> None:
    """For a step whose products are in `dtype`: all becomes fp32 but the frozen weights of that type."""
    for weight in model.parameters():
        if weight.is_floating_point() and not weight.requires_grad and weight.dtype != dtype:
            weight.data = weight.data.float()
    widen_trained(model)
    if not any(weight.dtype in HALVES for weight in model.parameters()):  # or a buffer would widen their inputs
        for buffer in model.buffers():
            buffer.data = buffer.data.float() if buffer.is_floating_point() else buffer.data


def _under_autocast(forward: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(forward)
    def mixed(model: Any, *arguments: Any, **named: Any) -> Any:
        narrow = next((weight for weight in model.parameters() if weight.dtype in HALVES), None)
        if narrow is None or torch.is_autocast_enabled(narrow.device.type):
            return forward(model, *arguments, **named)
        with torch.autocast(narrow.device.type, narrow.dtype):
            return forward(model, *arguments, **named)

    return mixed
