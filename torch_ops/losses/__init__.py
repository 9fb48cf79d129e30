"""The losses, as functions."""

from .hsigmoid import hsigmoid_loss
from .sampled import nce_loss, negative_sampling_loss, sampled_logits, sampled_softmax_loss

__all__ = ["hsigmoid_loss", "nce_loss", "negative_sampling_loss", "sampled_logits", "sampled_softmax_loss"]
