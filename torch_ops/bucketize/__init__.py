"""Per-column bucketing of numeric features, and embeddings of the buckets."""

from .embedding import BucketEmbedding
from .module import BatchBucketize
from .search import batch_bucketize

__all__ = ["BatchBucketize", "BucketEmbedding", "batch_bucketize"]
