"""The run's frozen base and adapter, loaded the way that Unsloth's own notebooks load theirs."""

import os
from pathlib import Path
from typing import Any

import torch

from ...optim.errors import Unsupported
from ..worker.job import Job
from ..workload import adapters
from .feeding import optional

SWITCHES = "graph", "checkpoint", "kept_layers"


def unsloth_model(job: Job) -> Any:
    """Patches Transformers and PEFT for the whole process, so it must come before they are imported."""
    adapter, arm, folder = job.config.adapter, job.arm, job.folder / "unsloth"
    assert adapter
    os.environ |= {
        "UNSLOTH_DISABLE_STATISTICS": "1",
        "UNSLOTH_COMPILE_LOCATION": str(folder / "generated"),  # or it writes into the user's folder
        "UNSLOTH_BLOCK_CUDAGRAPHS": str(int(bool(arm.graph))),
    }
    fast = optional("unsloth", "unsloth").FastLanguageModel
    shared = {
        "max_seq_length": job.config.workload.seq_len,
        "use_gradient_checkpointing": "unsloth" if arm.checkpoint else False,
    }
    base, _ = fast.from_pretrained(
        str(job.folder / "base"),
        dtype=torch.bfloat16,
        load_in_4bit=adapter.kind == "qlora",
        device_map={"": job.device},
        tokenizer_name=_blank_tokenizer(folder / "tokenizer", pad=int(job.description.get("pad_token_id") != 1)),
        fix_tokenizer=False,
        **shared,
    )
    config = adapters.peft_config(adapter, job.config.model.source)
    targets = sorted({name.partition(".lora_")[0].rpartition(".")[2] for name in job.weights})
    shape = {name: getattr(config, name) for name in ("r", "lora_alpha", "use_rslora")}
    model = fast.get_peft_model(
        base, target_modules=targets, checkpoint_skip_layers=arm.kept_layers or 0, **shape, **shared
    )
    trained = adapters.trained(model)
    if {name: tuple(weight.shape) for name, weight in trained.items()} != job.weights.shapes:
        raise Unsupported("the unsloth peer takes plain LoRA of one rank, on the same projections in every layer")
    for name, weight in trained.items():
        weight.data = job.weights[name].to(job.device)
    fast.for_training(model)
    return model


def require_graphs(device: torch.device) -> None:
    """Unsloth has the compiler hide its errors, and goes on without what failed."""
    from torch._inductor.cudagraph_trees import get_manager

    if get_manager(device.index, create_if_none_exists=False) is None:
        raise Unsupported("Unsloth did not use CUDA graphs for this model")


def _blank_tokenizer(folder: Path, pad: int) -> str:
    """Unsloth loads one with every model. If its `pad` were the model's, Unsloth would zero that token's embedding."""
    from tokenizers import Tokenizer
    from tokenizers.models import WordLevel
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(WordLevel({"<end>": 1 - pad, "<pad>": pad}, "<end>"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", pad_token="<pad>").save_pretrained(folder)
    return str(folder)
