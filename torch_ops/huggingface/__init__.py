"""The exact loss for Hugging Face's language models. `transformers` itself is never imported."""

from .fusing import fuse_loss

__all__ = ["fuse_loss"]
