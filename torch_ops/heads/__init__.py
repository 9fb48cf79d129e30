"""Output layers that replace `nn.Linear` plus `cross_entropy`."""

from .hierarchical import HierarchicalSigmoid
from .objectives import NCE, NegativeSampling, SampledSoftmax

__all__ = ["NCE", "HierarchicalSigmoid", "NegativeSampling", "SampledSoftmax"]
