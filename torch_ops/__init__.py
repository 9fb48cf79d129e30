"""PyTorch operators for models with very many classes."""

import importlib
from types import ModuleType

from . import huggingface, optim, paddle
from ._build.backends import backend, use_backend
from .bucketize import BatchBucketize, BucketEmbedding, EmbeddingBags, batch_bucketize, embedding_bags
from .heads import (
    NCE,
    FullSoftmax,
    Head,
    HierarchicalSigmoid,
    NegativeSampling,
    SampledSigmoid,
    SampledSoftmax,
)
from .ops.hsigmoid_loss import hsigmoid_loss
from .ops.linear_cross_entropy import linear_cross_entropy
from .ops.linear_log_probs import linear_log_probs
from .ops.sampled_logits import sampled_logits
from .ops.sampled_loss import nce_loss, negative_sampling_loss, sampled_sigmoid_loss, sampled_softmax_loss
from .ops.topk_index import TopKIndex
from .ops.topk_logits import topk_logits
from .rnn import GRU, GRUCell, GRUUnit, convert, gru_unit, to_torch
from .sampling import Candidates, InBatchSampler, LogUniformSampler, Sampler, UniformSampler, UnigramSampler
from .trees import Tree


def __getattr__(name: str) -> ModuleType:
    if name != "distributed":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(".distributed", __name__)  # On demand, since DTensor is slow to import.


__version__ = "0.2.0"

__all__ = [
    "GRU",
    "NCE",
    "BatchBucketize",
    "BucketEmbedding",
    "Candidates",
    "EmbeddingBags",
    "FullSoftmax",
    "GRUCell",
    "GRUUnit",
    "Head",
    "HierarchicalSigmoid",
    "InBatchSampler",
    "LogUniformSampler",
    "NegativeSampling",
    "SampledSigmoid",
    "SampledSoftmax",
    "Sampler",
    "TopKIndex",
    "Tree",
    "UniformSampler",
    "UnigramSampler",
    "backend",
    "batch_bucketize",
    "convert",
    "embedding_bags",
    "gru_unit",
    "hsigmoid_loss",
    "huggingface",
    "linear_cross_entropy",
    "linear_log_probs",
    "nce_loss",
    "negative_sampling_loss",
    "optim",
    "paddle",
    "sampled_logits",
    "sampled_sigmoid_loss",
    "sampled_softmax_loss",
    "to_torch",
    "topk_logits",
    "use_backend",
]
