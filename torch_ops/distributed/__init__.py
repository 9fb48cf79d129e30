"""Training on several processes: gradients that travel as rows, and tables sharded across ranks."""

from .replicas import data_parallel
from .sharding import shard_rows

__all__ = ["data_parallel", "shard_rows"]
