"""PyTorch operators for models with very many classes."""

import importlib
from types import ModuleType

from . import optim, paddle
from ._build.backends import backend, use_backend
from .bucketize import BatchBucketize, BucketEmbedding, batch_bucketize
from .heads import NCE, HierarchicalSigmoid, NegativeSampling, SampledSoftmax
from .ops.hsigmoid_loss import hsigmoid_loss
from .ops.linear_cross_entropy import linear_cross_entropy
from .ops.linear_log_probs import linear_log_probs
from .ops.sampled_logits import sampled_logits
from .ops.sampled_loss import nce_loss, negative_sampling_loss, sampled_sigmoid_loss, sampled_softmax_loss
from .ops.topk_logits import topk_logits
from .rnn import GRU, GRUCell, GRUUnit, gru_unit
from .sampling import Candidates, InBatchSampler, LogUniformSampler, UniformSampler, UnigramSampler
from .trees import Tree


def __getattr__(name: str) -> ModuleType:
    if name != "distributed":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(".distributed", __name__)  # On demand, since DTensor is slow to import.


__version__ = "0.1.0"

__all__ = [
    "GRU",
    "NCE",
    "BatchBucketize",
    "BucketEmbedding",
    "Candidates",
    "GRUCell",
    "GRUUnit",
    "HierarchicalSigmoid",
    "InBatchSampler",
    "LogUniformSampler",
    "NegativeSampling",
    "SampledSoftmax",
    "Tree",
    "UniformSampler",
    "UnigramSampler",
    "backend",
    "batch_bucketize",
    "gru_unit",
    "hsigmoid_loss",
    "linear_cross_entropy",
    "linear_log_probs",
    "nce_loss",
    "negative_sampling_loss",
    "optim",
    "paddle",
    "sampled_logits",
    "sampled_sigmoid_loss",
    "sampled_softmax_loss",
    "topk_logits",
    "use_backend",
]
