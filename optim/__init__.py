"""The optimizations as a library, and the model they share. Importing this package does not import torch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .batch import Batch
    from .errors import Unsupported
    from .model import Llama
    from .native.options import StepOptions
    from .native.step import TrainStep
    from .native.tuned import tuned_options
    from .spec import ModelSpec
    from .trainer import AdamWSettings, Trainer

__all__ = [
    "AdamWSettings",
    "Batch",
    "Llama",
    "ModelSpec",
    "StepOptions",
    "TrainStep",
    "Trainer",
    "Unsupported",
    "tuned_options",
]
_MODULES = {
    "AdamWSettings": "trainer",
    "Batch": "batch",
    "Llama": "model",
    "ModelSpec": "spec",
    "StepOptions": "native.options",
    "TrainStep": "native.step",
    "Trainer": "trainer",
    "Unsupported": "errors",
    "tuned_options": "native.tuned",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)
