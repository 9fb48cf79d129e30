"""Input features: buckets of numeric columns, and embeddings of numeric and categorical ones."""

from ..ops.batch_bucketize import batch_bucketize
from ..ops.embedding_bags import embedding_bags
from .bags import EmbeddingBags
from .embedding import BucketEmbedding
from .module import BatchBucketize

__all__ = ["BatchBucketize", "BucketEmbedding", "EmbeddingBags", "batch_bucketize", "embedding_bags"]
