"""PyTorch operators for models with very many classes."""

from . import optim, paddle, rows
from .bucketize import *  # noqa: F403
from .native import backend, use_backend
from .rnn import *  # noqa: F403

__version__ = "0.1.0"

__all__ = [
    "backend",
    "optim",
    "paddle",
    "rows",
    "use_backend",
]
