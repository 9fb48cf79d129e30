"""Samplers, which draw the negatives for the sampled losses."""

from .candidates import Candidates
from .in_batch import InBatchSampler
from .samplers import LogUniformSampler, Sampler, UniformSampler, UnigramSampler

__all__ = ["Candidates", "InBatchSampler", "LogUniformSampler", "Sampler", "UniformSampler", "UnigramSampler"]
