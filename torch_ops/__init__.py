"""PyTorch operators for models with very many classes."""

from . import optim, paddle
from .bucketize import *  # noqa: F403
from .heads import NCE, HierarchicalSigmoid, NegativeSampling, SampledSoftmax
from .losses import hsigmoid_loss, nce_loss, negative_sampling_loss, sampled_logits, sampled_softmax_loss
from .native import backend, use_backend
from .rnn import *  # noqa: F403
from .sampling import Candidates, InBatchSampler, LogUniformSampler, UniformSampler, UnigramSampler
from .trees import Tree
from .whole_table import topk_logits

__version__ = "0.1.0"

__all__ = [
    "NCE",
    "Candidates",
    "HierarchicalSigmoid",
    "InBatchSampler",
    "LogUniformSampler",
    "NegativeSampling",
    "SampledSoftmax",
    "Tree",
    "UniformSampler",
    "UnigramSampler",
    "backend",
    "hsigmoid_loss",
    "nce_loss",
    "negative_sampling_loss",
    "optim",
    "paddle",
    "sampled_logits",
    "sampled_softmax_loss",
    "topk_logits",
    "use_backend",
]
