"""Output layers that replace `nn.Linear` plus `cross_entropy`."""

from .full_softmax import FullSoftmax
from .head import Head
from .hierarchical_sigmoid import HierarchicalSigmoid
from .nce import NCE
from .negative_sampling import NegativeSampling
from .sampled_sigmoid import SampledSigmoid
from .sampled_softmax import SampledSoftmax

__all__ = [
    "NCE",
    "FullSoftmax",
    "Head",
    "HierarchicalSigmoid",
    "NegativeSampling",
    "SampledSigmoid",
    "SampledSoftmax",
]
