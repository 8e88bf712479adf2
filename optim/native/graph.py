"""Run a function of fixed tensors as one CUDA graph."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from ..errors import Unsupported


def release_memory() -> None:
    """An autograd graph that is garbage holds its tensors, and ties the weights' nodes to the stream that it ran on."""
    gc.collect()
    torch.cuda.empty_cache()


def leaves_room(device: torch.device) -> bool:
    """Whether an eager step fits beside the graphs. Their activations keep a pool that eager code cannot use."""
    torch.cuda.empty_cache()
    (free, total), reserved = torch.cuda.mem_get_info(device), torch.cuda.memory_reserved(device)
    allowed = torch.cuda.get_per_process_memory_fraction(device) * total - reserved
    return min(free, allowed) > 1.25 * (reserved - torch.cuda.memory_allocated(device))


class Graphed:
    """Each call does the work of `function` exactly once: the first eagerly, the rest by replay.

    The eager call lets kernels compile and state be allocated, so there is no warm-up to undo. `function` must take
    all that varies from tensors that the caller overwrites in place, and must not wait for the device.
    """

    def __init__(self) -> None:
        self._stream = _stream(torch.cuda.current_device())
        self._warm = False
        self._captured: tuple[torch.cuda.CUDAGraph, Tensor] | None = None

    @property
    def captured(self) -> bool:
        return self._captured is not None

    def forget(self) -> None:
        """Start over with an eager call. The stream stays, so its cuBLAS workspaces and autograd nodes still serve."""
        self._warm, self._captured = False, None

    def __call__(self, function: Callable[[], Tensor]) -> Tensor:
        if not self._warm:
            # cuBLAS and autograd keep state for each stream, so the eager call uses the one that will be captured.
            release_memory()
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                result = function()
            self._stream.synchronize()
            self._warm = True
            return result
        if self._captured is None:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                result = function()
            self._captured = graph, result
        graph, result = self._captured
        graph.replay()
        return result.clone()


@cache
def _stream(device: int) -> torch.cuda.Stream:
    """One for all graphs, as cuBLAS never frees a stream's workspace. It runs ahead of any side stream."""
    return torch.cuda.Stream(device, priority=-1)


@contextmanager
def refusing_to_wait(device: torch.device) -> Iterator[None]:
    """During a capture, a wait for the device raises Unsupported before it reaches CUDA and spoils the stream."""
    if device.type != "cuda" or not torch.cuda.is_current_stream_capturing():
        yield
        return
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    except RuntimeError as error:
        if "synchronizing CUDA operation" not in str(error):
            raise
        raise Unsupported("the model waits for the GPU, which a CUDA graph cannot") from error
    finally:
        torch.cuda.set_sync_debug_mode(mode)
