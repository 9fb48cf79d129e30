"""Adapters that give PaddlePaddle's own numbers, quirks included, for porting a model."""

from .gru import *  # noqa: F403
