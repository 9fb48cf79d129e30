"""`nn.Embedding` and `EmbeddingBags` on a sharded table."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._core.checks import check_tensor
from ..bucketize import EmbeddingBags
from ..ops.embedding_bags import check_bags, locate_ids, sum_bags
from ..ops.rows import lookup_rows
from .exchange import Ranks, call_together, checked_on_host
from .local_shard import local_shard, shard_generator


class ShardedEmbedding(nn.Embedding):
    def _local_padding_idx(self) -> int | None:
        held = Ranks(self.weight).held
        return (
            None
            if self.padding_idx is None or self.padding_idx not in held
            else self.padding_idx - held.start
        )

    def reset_parameters(self) -> None:
        self._reset_weight()

    @torch.no_grad()
    def _reset_weight(self) -> None:
        shard = local_shard(self.weight, sparse=False).normal_(generator=shard_generator(self.weight))
        if (padding := self._local_padding_idx()) is not None:
            shard[padding] = 0

    def forward(self, input: Tensor) -> Tensor:
        return call_together(ShardedEmbedding._look_up, self, input)

    def _look_up(self, input: Tensor) -> Tensor:
        check_tensor("input", input, (torch.int64, torch.int32), self.weight)
        ranks, padding = Ranks(self.weight), self._local_padding_idx()
        ids, positions = checked_on_host(input.long(), ranks.rows, None, "input").unique(return_inverse=True)

        def look_up(ids: Tensor) -> Tensor:
            shard = local_shard(self.weight, self.sparse)
            return F.embedding(ids, shard, padding, self.max_norm, self.norm_type, sparse=self.sparse)

        return F.embedding(positions, ranks.fetch(ids, look_up), scale_grad_by_freq=self.scale_grad_by_freq)


class ShardedEmbeddingBags(EmbeddingBags):
    def reset_parameters(self) -> None:
        self._reset_weight()

    @torch.no_grad()
    def _reset_weight(self) -> None:
        local_shard(self.weight, sparse=False).normal_(std=0.02, generator=shard_generator(self.weight))

    def forward(self, ids: Tensor, lengths: Tensor | None = None, id_weights: Tensor | None = None) -> Tensor:
        return call_together(ShardedEmbeddingBags._sum_bags, self, ids, lengths, id_weights)

    def _sum_bags(self, ids: Tensor, lengths: Tensor | None, id_weights: Tensor | None) -> Tensor:
        """Fetches each distinct row once, and sums the bags over those as one column."""
        ranks, bags = Ranks(self.weight), ids if lengths is None else lengths
        check_bags(ids, lengths, id_weights, self.weight, len(self.num_embeddings))
        # On the host, where a bad id raises. An assert on a GPU would leave the other ranks waiting.
        rows, _ = locate_ids(
            ids.cpu(), self._offsets.cpu(), None if lengths is None else lengths.cpu(), ranks.rows
        )
        rows = rows.to(ids.device)
        distinct = rows[rows >= 0].unique()
        positions = torch.searchsorted(distinct, rows).masked_fill(rows < 0, -1)

        def look_up(ids: Tensor) -> Tensor:
            shard = local_shard(self.weight, sparse=self.sparse)
            return lookup_rows(shard, ids, sparse=self.sparse).to(shard.dtype)

        table, offsets = ranks.fetch(distinct, look_up), positions.new_tensor([0, len(distinct)])
        sizes = (torch.ones_like(ids) if lengths is None else lengths).reshape(-1, 1)
        factors = None if id_weights is None else id_weights.flatten()
        sums = sum_bags(positions, table, offsets, sizes, factors, self.mode, sparse=False)
        return sums.view(*bags.shape, self.embedding_dim)
