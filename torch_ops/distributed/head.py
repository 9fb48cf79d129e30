"""What all sharded heads share. Training fetches rows; exact evaluation sends the examples to the rows."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.checks import accumulator_dtype
from .._core.ids import checked_ids
from ..heads.head import Head
from ..ops.rows import lookup_rows
from ..ops.softmax import all_logits
from .exchange import Pool, Ranks, collective
from .local_shard import local_shard, shard_generator


class ShardedHead(Head):
    is_sharded = True

    log_prob = collective(Head.log_prob)
    topk = collective(Head.topk)
    sample = collective(Head.sample)

    def reset_weight(self) -> None:
        self.fill_weight(self._held_table()[0])

    def fill_weight(self, rows: Tensor, generator: torch.Generator | None = None) -> None:
        super().fill_weight(rows, generator or shard_generator(self.weight))

    def _held_table(self, sparse: bool = False) -> tuple[Tensor, Tensor | None]:
        return local_shard(self.weight, sparse), None if self.bias is None else local_shard(self.bias, sparse)

    def _fetch(self, ids: Tensor) -> Tensor:
        """The weight's rows at ascending `ids`, with the bias as one more column."""

        def look_up(ids: Tensor) -> Tensor:
            weight, bias = self._held_table(self.sparse)
            rows = lookup_rows(weight, ids, self.sparse)
            if bias is not None:
                rows = torch.cat([rows, lookup_rows(bias, ids, self.sparse)[:, None]], 1)
            return rows.to(weight.dtype)

        return Ranks(self.weight).fetch(ids, look_up)

    def _weight_and_bias(self, rows: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.bias is None:
            return rows, None
        weight, bias = rows.split([self.in_features, 1], 1)
        return weight, bias.squeeze(1)

    def _rows(self, ids: Tensor) -> tuple[Tensor, Tensor | None]:
        """In the accumulator's dtype. `ids` ascend from -1, which gets zeros."""
        rows = self._fetch(ids[1:]).to(accumulator_dtype(self.weight.dtype))
        return self._weight_and_bias(F.pad(rows, (0, 0, 1, 0)))

    def _all_logits(self, query: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """(N, rows of the whole table), given this rank's part of it."""
        pool = Pool(self.weight, query)
        logits = F.pad(all_logits(pool.queries, weight, bias), (0, pool.ranks.chunk - len(weight)))
        return pool.answers(logits).flatten(1)[:, : pool.ranks.rows]

    def _excluded(self, input: Tensor, exclude: Tensor | None) -> Tensor:
        """(N, E), range-checked."""
        if exclude is None:
            return input.new_empty(len(input), 0, dtype=torch.int64)
        return checked_ids(exclude, self.num_classes, -1, "exclude").expand(len(input), -1)
