"""Training on several processes: gradients that travel as rows, and tables sharded across ranks."""

import atexit
import time

from .replicas import data_parallel
from .sharding import shard_rows

__all__ = ["data_parallel", "shard_rows"]

# A device mesh keeps Gloo's threads alive past `destroy_process_group`. One that is still waiting for the GIL,
# to let go of its last tensors, aborts the process when Python shuts down. Sleeping hands it the GIL first.
atexit.register(time.sleep, 0.2)
