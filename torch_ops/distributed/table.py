"""A head's table whose rows are spread over ranks. Training fetches rows, and exact methods go to the rows."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from .._core.checks import accumulator_dtype
from .._core.shards import held_rows
from ..heads.table import LocalTable
from ..ops.conventions import as_rows, reduce_losses
from ..ops.linear_cross_entropy import smoothed_losses
from ..ops.logits import OUTSIDE, Logits, all_logits, block_size
from ..ops.quantile_classes import quantile_classes, split_points
from ..ops.rank_counts import rank_counts
from ..ops.rows import lookup_rows, row_logits
from ..ops.table_scan import TableSums
from ..ops.table_sums import table_sums
from ..ops.topk_logits import best_of, top_classes
from ..ops.tree_log_prob import leaf_log_probs
from ..ops.tree_rank import count_rivals
from ..ops.tree_sample import LogitsAt, random_descent
from ..trees import Tree
from .exchange import Pool, Ranks, call_together, checked_on_host
from .local_shard import from_shard, local_shard, shard_generator
from .tree_search import likeliest_leaves


class ShardedTable(LocalTable):
    """`weight` and `bias` are DTensors. `LocalTable` says what each method gives."""

    is_whole = False
    call = staticmethod(call_together)

    def __init__(self, weight: Tensor, bias: Tensor | None, sparse: bool) -> None:
        super().__init__(weight, bias, sparse)
        self.ranks = Ranks(weight)

    def checked_ids(self, ids: Tensor, limit: int, absent: int, name: str) -> Tensor:
        return checked_on_host(ids, limit, absent, name)

    def held_ids(self, rows: int | None = None) -> Tensor:
        held = self.ranks.held if rows is None else held_rows(rows, self.ranks.mesh)
        return torch.arange(held.start, held.stop, device=self.ranks.device)

    def held_part(self, by_row: Tensor) -> Tensor:
        return by_row[self.ranks.held.start : self.ranks.held.stop]

    def held(self, sparse: bool = False) -> tuple[Tensor, Tensor | None]:
        bias = None if self.bias is None else local_shard(self.bias, sparse=sparse)
        return local_shard(self.weight, sparse=sparse), bias

    def held_after_resize(self, parameter: Tensor, rows: int) -> Tensor:
        ids, shard = self.held_ids(rows), local_shard(parameter, sparse=False)
        return Ranks(parameter).fetch(ids[ids < parameter.shape[0]], lambda positions: shard[positions])

    def spread(self, part: Tensor, rows: int) -> Tensor:
        return from_shard(part, rows, self.ranks.mesh)

    def collected(self, part: Tensor) -> Tensor:
        return from_shard(part, self.ranks.rows, self.ranks.mesh).full_tensor()

    def total(self, tensor: Tensor) -> Tensor:
        dist.all_reduce(tensor := tensor.clone(), group=self.ranks.group)
        return tensor

    def generator(self) -> torch.Generator:
        return shard_generator(self.weight)

    def rows_at(self, ids: Tensor) -> tuple[Tensor, Tensor | None]:
        """`ids` must ascend."""

        def look_up(positions: Tensor) -> Tensor:  # The bias travels as one more column.
            weight, bias = self.held(sparse=self.sparse)
            rows = lookup_rows(weight, positions, sparse=self.sparse)
            if bias is not None:
                rows = torch.cat([rows, lookup_rows(bias, positions, sparse=self.sparse).view(-1, 1)], 1)
            return rows.to(weight.dtype)

        rows = self.ranks.fetch(ids[ids >= 0], look_up).to(accumulator_dtype(self.weight.dtype))
        rows = F.pad(rows, (0, 0, len(ids) - len(rows), 0))
        return (rows, None) if self.bias is None else (rows[:, :-1], rows[:, -1])

    def logits(self, input: Tensor, bias: Tensor | None, exclude: Tensor | None, **options: Any) -> Logits:
        logits = Logits.of(input, self.held()[0], bias, **options)
        if exclude is None:
            return logits
        exclude = as_rows(exclude.expand(*input.shape[:-1], -1))  # `_pooled` finds them in the shards.
        return logits._replace(
            exclude=exclude, exclude_rows=torch.arange(len(exclude), device=exclude.device)
        )

    def _pooled(self, logits: Logits) -> tuple[Pool, Logits]:
        """The logits of all ranks' examples for this rank's rows."""
        input, scales, exclude = logits.input, logits.scales, logits.excluded()
        pool = Pool(self.ranks, input if scales is None else torch.cat([input, scales[:, None]], 1))
        input, scales = (
            (pool.queries, None) if scales is None else (pool.queries[:, :-1], pool.queries[:, -1])
        )
        options: dict[str, Any] = dict(softcap=logits.softcap, unit_rows=logits.unit_rows)
        exclude = pool.gather_ids(self._or_empty(exclude, logits.input))
        return pool, Logits.of(input, logits.weight, logits.bias, scales=scales, exclude=exclude, **options)

    def _or_empty(self, exclude: Tensor | None, input: Tensor) -> Tensor:
        """(N, E). Some ranks may exclude classes while others do not."""
        if exclude is None:
            return input.new_empty(len(input), 0, dtype=torch.int64)
        return exclude.expand(len(input), -1)

    def all_logits(self, logits: Logits) -> Tensor:
        pool, pooled = self._pooled(logits)
        held = F.pad(all_logits(pooled), (0, self.ranks.chunk - len(self.ranks.held)))
        return pool.answers(held).flatten(1)[:, : self.ranks.rows].contiguous()

    def sums(self, logits: Logits, ids: Tensor, wanted: Sequence[str]) -> TableSums:
        pool, pooled = self._pooled(logits)
        picked, *others = table_sums(pooled, pool.gather_ids(ids), wanted=wanted)
        answers = pool.answers(torch.cat([torch.stack(others, 1), picked], 1))  # (N, W, X)
        by_rank = TableSums(
            answers[:, :, len(others) :][:, :, : ids.shape[1]], *answers.unbind(2)[: len(others)]
        )
        totals = TableSums(*(each.sum(1) for each in by_rank))
        return totals._replace(log_sum=by_rank.log_sum.logsumexp(1).clamp(min=OUTSIDE))

    def cross_entropy(
        self,
        logits: Logits,
        target: Tensor,
        *,
        reduction: str,
        sample_weight: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        is_counted = target >= 0
        logits = logits._replace(input=torch.where(is_counted[:, None], logits.input, 0))
        wanted = ("log_sum", "logit_sum") if options.get("label_smoothing") else ("log_sum",)
        losses = smoothed_losses(self.sums(logits, target[:, None], wanted), **options)
        return reduce_losses(losses, is_counted, sample_weight, reduction)

    def top_classes(self, logits: Logits, k: int, normalizer: bool) -> tuple[Tensor, Tensor, Tensor]:
        pool, pooled = self._pooled(logits)
        values, classes, log_sums = top_classes(pooled, pool.widest(k), normalizer=normalizer)
        classes = pool.answers(classes + self.ranks.held.start)
        values, classes = best_of(pool.answers(values).flatten(1), classes.flatten(1), k)
        return (
            values,
            classes,
            pool.answers(log_sums[:, None])[:, :, 0].logsumexp(1) if normalizer else log_sums,
        )

    def rank_counts(self, logits: Logits, ids: Tensor) -> Tensor:
        pool, pooled = self._pooled(logits)
        held = pool.gather_ids(ids)
        counts = [held[:, :0]]
        for target in held.unbind(1):
            thresholds = self.total(rank_counts(pooled, target)[1])  # Only its owner knows a target's logit.
            counts.append(rank_counts(pooled, target, thresholds)[0][:, None])
        return pool.answers(torch.cat(counts, 1)).sum(1)[:, : ids.shape[1]]

    def quantile_classes(self, logits: Logits, points: Tensor) -> Tensor:
        """A point first finds its shard by the shards' total probabilities, and then its class within it."""
        pool, pooled = self._pooled(logits)
        log_sums = top_classes(pooled, 0, normalizer=True)[2]
        log_masses = pool.answers(log_sums[:, None])[:, :, 0]
        owners, within = split_points(log_masses, points)
        classes = quantile_classes(pooled, pool.gather_padded(within.nan_to_num(), 0))
        classes = pool.answers(torch.where(classes < 0, -1, classes + self.ranks.held.start))
        return classes.gather(1, owners.clamp(min=0)[:, None])[:, 0].masked_fill(owners < 0, -1)

    def tree_log_prob(self, tree: Tree, input: Tensor) -> Tensor:
        return leaf_log_probs(self.all_logits(Logits.of(input, *self.held())).T, tree.parent_edges)

    def tree_rank(self, tree: Tree, input: Tensor, target: Tensor, exclude: Tensor | None) -> Tensor:
        size = block_size(input, tree.num_classes * self.ranks.size)
        exclude, counts = self._or_empty(exclude, input), []
        for first in range(0, max(self.ranks.announce([0] * self.ranks.size, len(input))[1], 1), size):
            examples = slice(first, first + size)
            log_probs = self.tree_log_prob(tree, input[examples])
            counts.append(count_rivals(log_probs, target[examples], exclude[examples]))
        return torch.cat(counts)

    def _logits_at(self, input: Tensor) -> LogitsAt:
        """Sends the examples to all ranks once. From then on only node ids and logits travel."""
        pool, (weight, bias) = Pool(self.ranks, input), self.held()

        def logits_at(nodes: Tensor) -> Tensor | None:
            held = pool.gather_ids(nodes if (nodes >= 0).any() else nodes[:, :0])
            if not held.shape[1]:
                return None
            if len(weight):
                logits = row_logits(pool.queries, held, weight, bias, may_be_absent=True, sparse=False)
            else:
                logits = pool.queries.new_zeros(held.shape)
            return F.pad(pool.answers(logits).sum(1), (0, nodes.shape[1] - held.shape[1]))

        return logits_at

    def tree_topk(self, tree: Tree, input: Tensor, k: int, exclude: Tensor | None) -> tuple[Tensor, Tensor]:
        input = input.to(accumulator_dtype(input.dtype))
        return likeliest_leaves(self._logits_at(input), tree, input, k, self._or_empty(exclude, input))

    def tree_sample(self, tree: Tree, input: Tensor, draws: int, seed: Tensor) -> Tensor:
        return random_descent(self._logits_at(input), tree.edge_vertices, seed, len(input), draws)
