"""Adapters that give PaddlePaddle's own numbers, quirks included, for porting a model."""

from .gru import GRUUnit, dynamic_gru, gru_unit
from .hsigmoid import hsigmoid_loss
from .noise_contrastive import NCE, nce

__all__ = ["NCE", "GRUUnit", "dynamic_gru", "gru_unit", "hsigmoid_loss", "nce"]
