"""The worker that draws each seed's weights and measures every arm's held-out loss: plain Transformers in fp32.

It has a process of its own, so no arm's patches, precision or memory reach it, and its work is on no arm's clock.
"""

from collections.abc import Iterator

import numpy as np
import torch
from safetensors.torch import save_file

from ...optim.errors import Unsupported
from ..config.errors import InputError
from ..worker.evidence import number
from ..worker.initial import write_weights
from ..worker.job import Job
from ..worker.messages import Result
from ..worker.meters import meter_for, torch_device
from ..worker.reference import Reference
from ..workload import adapters, models
from .files import HELD_OUT, LATEST, initial_weights

MOST_OF_A_GPU = 1 / 8  # a larger model stays on the host, and its layers visit the GPU one at a time


class Evaluator:
    def __init__(self, job: Job) -> None:
        try:
            self._device = device = torch_device(job.config.device)
            if device.type == "cpu":
                torch_device(job.config.device, job.config.memory_limit_gib)  # refuses a cap that no arm could keep
        except Unsupported as error:
            raise InputError(str(error)) from None
        torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.allow_tf32 = False
        self._job, self._facts = job, None
        if (job.folder / "buffers.safetensors").exists():  # it takes the place of one that died
            model = job.transformers_model(torch.device("cpu"), None)
        else:
            model, self._facts = write_weights(job, device, perturb=False)
        size = sum(parameter.nbytes for parameter in model.parameters())
        if device.type == "cuda" and size < MOST_OF_A_GPU * torch.cuda.mem_get_info(device)[0]:
            model.to(device)
        self._reference = Reference(model.eval(), job.adamw, device=device)
        self._batch = job.rows(np.arange(len(job.stream(HELD_OUT)["ids"]) // job.config.workload.seq_len), HELD_OUT)

    def described(self) -> Result:
        meter = meter_for(self._device)
        return Result(model=self._facts, devices=[meter.device], drivers=meter.drivers)

    def initial(self, seed: int) -> Result:
        job = self._job
        if not (path := job.folder / initial_weights(job, seed)).exists():
            torch.manual_seed(seed)
            model = adapters.redrawn(self._reference.model) if job.config.adapter else models.build(job.description)
            save_file({name: model.get_parameter(name).detach().cpu().contiguous() for name in job.weights}, path)
        return self.loss(path.name)

    def loss(self, file: str) -> Result:
        self._job.progress("evaluating")
        weights, own = self._job.weights_in(file), self._reference.weights()
        for name in weights:
            own[name].copy_(weights[name])
        self._reference.fit()  # arms come and go
        loss = self._reference.loss(self._batch)
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
        return Result(loss=number(loss), targets=self._batch.target_count)


def serve(job: Job, runner: str, requests: Iterator[str]) -> Iterator[Result]:
    """`describe`, `initial SEED` and `latest`, in any order."""
    evaluator = Evaluator(job)
    for request in requests:
        match request.split():
            case ["initial", seed]:
                yield evaluator.initial(int(seed))
            case ["latest"]:
                yield evaluator.loss(LATEST)
            case _:
                yield evaluator.described()
