"""Training on several processes: gradients that travel as rows, and tables sharded across ranks."""

import atexit

from .replicas import data_parallel
from .sharding import shard_rows
from .shutdown import release_destroyed_groups

__all__ = ["data_parallel", "shard_rows"]

atexit.register(release_destroyed_groups)
