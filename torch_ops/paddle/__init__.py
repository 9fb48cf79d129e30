"""Adapters that give PaddlePaddle's own numbers, quirks included, for porting a model."""

from .gru import *  # noqa: F403
from .hsigmoid import hsigmoid_loss
from .noise_contrastive import NCE, nce

__all__ = ["NCE", "hsigmoid_loss", "nce"]
