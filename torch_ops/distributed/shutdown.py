"""Ends Gloo's threads before Python shuts down.

A thread needs the GIL to let go of its last collective's tensors, and aborts the process if it is still waiting
for that when Python finalises. A group joins its threads when its last owner goes, which is meant to be in
`destroy_process_group`. But meshes, which PyTorch's caches keep for ever, and DDP wrappers own groups too.
"""

import gc

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from .._core.private_distributed import forget_groups
from .replicas import RowDataParallel


def release_destroyed_groups() -> None:
    if dist.is_initialized():
        return
    for owner in gc.get_objects():
        if issubclass(type(owner), RowDataParallel):
            owner.release_group()
        elif issubclass(type(owner), DeviceMesh):
            forget_groups(owner)
