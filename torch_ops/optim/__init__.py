"""Optimizers and gradient clipping for models that mix dense and sparse gradients."""

from .clip import clip_grad_norm_
from .optimizers import SGD, Adagrad, AdamW

__all__ = ["SGD", "Adagrad", "AdamW", "clip_grad_norm_"]
