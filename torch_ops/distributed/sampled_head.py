"""`NCE`, `SampledSoftmax` and `NegativeSampling` on a sharded table."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._core.checks import accumulator_dtype
from ..heads.sampled import SampledHead
from ..ops.conventions import check_table, flat_sample_weight
from ..ops.table_pass import best_of, scan_logits
from .exchange import Pool, Ranks, collective, held_rows
from .head import ShardedHead
from .local_shard import from_shard


class ShardedSampledHead(ShardedHead, SampledHead):
    nll = collective(SampledHead.nll)
    resize = collective(SampledHead.resize)

    @collective
    def loss(self, input: Tensor, target: Tensor, sample_weight: Tensor | None) -> Tensor:
        if sample_weight is not None:  # Otherwise it would be checked only after the exchange.
            check_table(input, self.weight, self.bias)
            flat_sample_weight(input, sample_weight)
        return super().loss(input, target, sample_weight)

    def _held_classes(self) -> Tensor:
        held = Ranks(self.weight).held
        return torch.arange(held.start, held.stop, device=self.weight.device)

    def _exact_table(self) -> tuple[Tensor, Tensor | None]:
        weight, bias = super()._exact_table()
        if len(weight):
            return weight, bias
        # A rank without rows answers as if it had one class of probability zero.
        bias = weight.new_empty(0, dtype=accumulator_dtype(weight.dtype)) if bias is None else bias
        return F.pad(weight, (0, 0, 0, 1)), F.pad(bias, (0, 1), value=-torch.inf)

    def index_vectors(self) -> Tensor:
        """(V, D'), sharded as the weight is. `.to_local()` gives this rank's part of the index."""
        table = self.weight
        width = self.query_vectors(torch.empty(0, self.in_features, dtype=table.dtype, device=table.device))
        shard = super().index_vectors()[: len(Ranks(table).held), : width.shape[1]]
        return from_shard(shard, self.num_classes, table.device_mesh)  # type: ignore[attr-defined]

    def _logits_and_log_sum(self, query: Tensor, ids: Tensor, skipped: Tensor) -> tuple[Tensor, Tensor]:
        ids = torch.cat([skipped[:, None], ids], 1)
        pool = Pool(self.weight, query, ids.shape[1])
        held = pool.gather_ids(ids)
        logits, log_sums = super()._logits_and_log_sum(pool.queries, held[:, 1:], held[:, 0])
        # A finite stand-in for the log of an empty sum keeps the derivatives from being NaN.
        answers = pool.answers(torch.cat([log_sums.clamp(min=-1e30)[:, None], logits], 1))
        return answers[:, :, 1 : ids.shape[1]].sum(1), answers[:, :, 0].logsumexp(1)

    def _log_prob(self, input: Tensor) -> Tensor:
        return self._all_logits(self._query(input), *self._exact_table()).log_softmax(1)

    def _topk(self, input: Tensor, k: int, exclude: Tensor | None) -> tuple[Tensor, Tensor]:
        exclude = self._excluded(input, exclude)
        pool = Pool(self.weight, self._query(input), exclude.shape[1])
        held = pool.gather_ids(exclude)
        logits, classes, log_sums = scan_logits(
            pool.queries, *self._exact_table(), pool.widen(k), held, None, True
        )
        answers = pool.answers(torch.cat([log_sums[:, None], logits], 1))
        classes = pool.answers(classes + pool.ranks.held.start)
        logits, classes = best_of(answers[:, :, 1:].flatten(1), classes.flatten(1), k)
        return logits - answers[:, :, 0].logsumexp(1, keepdim=True), classes

    def _quantile_classes(self, query: Tensor, points: Tensor) -> Tensor:
        """A point first finds its shard by the shards' total probabilities, and then its class within it."""
        pool = Pool(self.weight, query, points.shape[1])
        ranks, queries = pool.ranks, pool.queries
        log_sums = scan_logits(queries, *self._exact_table(), 0, None, None, True)[2]
        shares = pool.answers(log_sums[:, None])[:, :, 0].double().softmax(1)
        ends = shares.cumsum(1)
        points = points * ends[:, -1:]
        owners = torch.searchsorted(ends, points, right=True).clamp(max=(ranks.rows - 1) // ranks.chunk)
        within = ((points - (ends - shares).gather(1, owners)) / shares.gather(1, owners)).clamp(
            0, 1 - 2**-50
        )
        classes = super()._quantile_classes(queries, pool.gather_padded(within, 0)) + ranks.held.start
        return pool.answers(classes).gather(1, owners[:, None])[:, 0]

    def _rows_to_keep(self, num_classes: int) -> tuple[Tensor, Tensor, Tensor | None]:
        held = held_rows(num_classes, self.weight.device_mesh)  # type: ignore[attr-defined]
        classes = torch.arange(held.start, held.stop, device=self.weight.device)
        return classes, *self._weight_and_bias(self._fetch(classes[classes < self.num_classes]))

    def _replace_data(self, parameter: Tensor, data: Tensor) -> None:
        table = from_shard(data, self.num_classes, parameter.device_mesh)  # type: ignore[attr-defined]
        torch.utils.swap_tensors(parameter, nn.Parameter(table, parameter.requires_grad))
