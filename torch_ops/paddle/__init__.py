"""Adapters that give PaddlePaddle's own numbers, quirks included, for porting a model."""

from .gru import dynamic_gru
from .hsigmoid import hsigmoid_loss
from .noise_contrastive import NCE, nce

__all__ = ["NCE", "dynamic_gru", "hsigmoid_loss", "nce"]
