"""Collective operations under `torchrun` or `accelerate launch`. In a single process they are no-ops."""

import atexit
import functools
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import torch

T = TypeVar("T")


def get_world_size() -> int:
    """Return the number of processes."""
    return int(os.environ.get("WORLD_SIZE", 1)) if "MASTER_ADDR" in os.environ and "RANK" in os.environ else 1


def get_rank() -> int:
    """Return the global rank of this process."""
    return int(os.environ["RANK"]) if get_world_size() > 1 else 0


def get_local_device(device: str) -> str:
    """Resolve "cuda" to the GPU of this process's local rank in a distributed run."""
    return f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if device == "cuda" and get_world_size() > 1 else device


@functools.cache
def init_distributed() -> Any:
    """Initialize the default process group if necessary, and return `torch.distributed`."""
    import torch
    import torch.distributed as dist

    if not dist.is_initialized():
        dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
        atexit.register(dist.destroy_process_group)
    return dist


def shard_items(items: Sequence[T]) -> Sequence[T]:
    """Return this process's shard of `items`. With fewer items than processes, some are repeated."""
    return items[get_rank() % len(items) :: get_world_size()]


def sum_across_processes(tensor: "torch.Tensor") -> "torch.Tensor":
    """Sum `tensor` over all processes in place, and return it."""
    if get_world_size() > 1:
        init_distributed().all_reduce(tensor)
    return tensor


def broadcast_from_rank_zero(value: T) -> T:
    """Return rank 0's `value`, so that all processes take the same branch even if their arithmetic differs."""
    objects = [value]
    if get_world_size() > 1:
        init_distributed().broadcast_object_list(objects)
    return objects[0]
