"""Write the weights from which every arm starts."""

import hashlib
import json
from contextlib import nullcontext
from typing import Any

import torch
from safetensors.torch import save_file

from ...receipts.schema import Model
from ..workload import adapters, models
from ..workload.sizes import Sizes
from .drawing import DrawingInParallel
from .job import Job


def write_weights(job: Job, device: torch.device | None = None, perturb: bool = True) -> tuple[Any, Model]:
    """Draw or load the model. Returns it, on the CPU, and what the receipt says of it. `device` makes any nf4.

    With `perturb`, no matrix of an adapter starts at zero.
    """
    config, adapter, cpu = job.config, job.config.adapter, torch.device("cpu")
    job.progress("loading the model" if config.model.pretrained else "drawing the weights")
    torch.manual_seed(config.workload.seed)
    pretrained = models.base_of(config.model) if config.model.pretrained else None
    digest = hashlib.sha256()

    def add_to_digest(weights: dict[str, Any]) -> None:
        for name in sorted(weights) if pretrained else ():
            digest.update(weights[name].detach().float().contiguous().numpy().data)

    if adapter:
        with nullcontext() if pretrained else DrawingInParallel():
            base = models.build(job.description, pretrained, adapters.stored_dtype(adapter, pretrained))
        add_to_digest(dict(base.named_parameters()))
        adapters.write_base(base, adapter, job.folder / "base", device or cpu)
        del base
        where = (device or cpu) if adapter.kind == "qlora" else cpu  # a CPU is slow to widen nf4
        model = adapters.wrap(adapters.read_base(job.folder / "base", where, "auto"), adapter, config.model.source)
        adapters.start(model, config.model.source, perturb)
        parameters = adapters.trained(model.cpu())
    else:
        model = models.build(job.description, pretrained)
        parameters = dict(model.named_parameters())
    add_to_digest(parameters)
    output = model.get_output_embeddings().weight
    if output is not model.get_input_embeddings().weight:  # whatever the config says, as Transformers loads it
        job.description.update(models.untied(job.description), tie_word_embeddings=False)
        (job.folder / "model.json").write_text(json.dumps(job.description), encoding="utf-8")
    head = next(name for name, parameter in model.named_parameters() if parameter is output)
    weights = {name: parameter.detach().contiguous() for name, parameter in parameters.items()}
    save_file(weights, job.folder / "weights.safetensors", {"head": head})
    stored = model.state_dict()
    buffers = {name: buffer.clone().contiguous() for name, buffer in model.named_buffers() if name in stored}
    save_file(buffers, job.folder / "buffers.safetensors")
    sizes = Sizes.of_model(model)
    facts = Model(architecture=model.config.model_type, parameters=sizes.parameters)
    facts.weights_sha256 = digest.hexdigest() if pretrained else None
    if adapter:
        facts.trained_parameters = sizes.trained
    return model, facts
