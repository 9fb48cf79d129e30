"""`nn.Embedding` on a sharded table."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._core.checks import check_tensor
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
