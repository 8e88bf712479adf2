"""A worker takes its seat, joins the other ranks, and checks that data passes between them."""

import contextlib
import os
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ...optim.pipeline.graphed import idle_pool_bytes
from ...optim.pipeline.link import check_link
from ..worker.job import Job
from ..worker.meters import Meter, meter_for
from .placement import SEAT_VARIABLE, Seat
from .watch import Watch


def take_seat(job: Job) -> tuple[Job, Seat]:
    """Pin this process, and return the job with the seat's device in its config."""
    seat = Seat.model_validate_json(os.environ[SEAT_VARIABLE])
    if seat.cores:
        torch.set_num_threads(len(seat.cores))
    if seat.cores and hasattr(os, "sched_setaffinity"):
        for thread in Path("/proc/self/task").iterdir():  # later threads inherit it
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), seat.cores)
    device = "cpu" if seat.gpu is None else f"cuda:{seat.gpu}"
    return replace(job, config=job.config.model_copy(update={"device": device})), seat


class Group:
    """The default process group: NCCL on GPUs and gloo on a CPU."""

    def __init__(self, job: Job, seat: Seat, watch: Watch, link_timeout_s: float) -> None:
        self.seat, self._watch = seat, watch
        self.backend = "gloo" if seat.gpu is None else "nccl"
        # The watchdog and the harness end a rank before the libraries' own limit does, and say why.
        # That limit also runs while the rank is frozen between its turns.
        patience = timedelta(days=7, seconds=job.config.protocol.timeout_s)
        self._store: dist.Store
        if seat.meeting:
            address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            self._store = dist.PrefixStore(seat.meeting, dist.TCPStore(*address, timeout=patience))
        else:  # a file needs no port
            self._store = dist.FileStore(str(seat.folder / "store"), seat.ranks)
        job.progress("waiting for the other ranks")
        self._store.set(f"started/{seat.rank}", "")  # a barrier that needs no connection between the ranks
        with watch.waiting():
            self._store.wait([f"started/{rank}" for rank in range(seat.ranks)])
        job.progress("checking the first transfer")
        with watch.first_transfer(link_timeout_s):
            dist.init_process_group(
                self.backend, store=self._store, rank=seat.rank, world_size=seat.ranks, timeout=patience
            )
            # Python values go by gloo, which keeps them off the GPU and off its streams.
            self._values = dist.new_group(backend="gloo", timeout=patience) if self.backend == "nccl" else None
            self.link = check_link(job.device)
        job.progress("building")

    def gather(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self.seat.ranks
        with self._watch.call():
            dist.all_gather_object(values, value, self._values)
        return values


class RankMeter(Meter):
    """This rank's memory, and the count and energy of all ranks' devices."""

    def __init__(self, device: torch.device, group: Group) -> None:
        self._own, self._group, self._cuda = meter_for(device), group, device.type == "cuda"
        self.drivers, self.memory_bytes = self._own.drivers, self._own.memory_bytes
        units: list[object] = [(group.seat.host, core) for core in group.seat.cores]
        if self._cuda:
            self.drivers["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
            units = [str(torch.cuda.get_device_properties(device).uuid)]
        name = self._own.device.name
        count = len({unit for other, units in group.gather((name, units)) if other == name for unit in units})
        self.device = self._own.device.model_copy(update={"count": count})

    def reset_peak(self) -> None:
        self._own.reset_peak()

    def peak_bytes(self) -> int | None:
        peak = self._own.peak_bytes()
        return peak and peak + (idle_pool_bytes() if self._cuda else 0)

    def joules(self) -> float | None:
        readings = self._group.gather(self._own.joules())
        return None if None in readings else sum(readings)
