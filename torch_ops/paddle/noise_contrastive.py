import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._core.arrays import Counts, as_array
from .._core.checks import check_choice, check_integer, check_shape, check_tensor
from .._core.fixed_state import FixedState, State, fixed_tensor
from .._core.ids import checked_ids
from .._core.private import outside_the_compiler
from .._core.randomness import random_bits
from .._core.recomputation import RecentCalls
from .._core.table_module import TableModule
from ..ops.conventions import IDS, check_table, softplus
from ..ops.rows import row_logits
from ..ops.sampler import draw_classes
from ..sampling import LogUniformSampler, UniformSampler, UnigramSampler
from ..sampling.samplers import check_draws

SAMPLERS = ("uniform", "log_uniform", "custom_dist")
REALS = (torch.float32, torch.float64)
PaddleSampler = UniformSampler | LogUniformSampler | UnigramSampler


def nce(
    input: Tensor,
    label: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    sample_weight: Tensor | None = None,
    *,
    num_neg_samples: int = 10,
    sampler: str | int = "uniform",
    custom_dist: Counts | None = None,
    custom_neg_classes: Any = None,
    seed: int = 0,
    is_sparse: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Paddle's `nce` operator: cost (N, 1), and sample_logits and sample_labels (N, T + K), labels first.

    The score is `o = sigmoid(logit)`, which `sample_logits` holds. With `b = K * q`, the cost is
    `sum_labels -log(o / (o + b)) + sum_negatives -log(b / (o + b))`. `custom_neg_classes`, (K,) or (N, K),
    replaces the draws.

    Args:
        input: `(N, D)`, float32 or float64.
        label: `(N, T)` or `(N,)`, int64.
        weight: `(V, D)`.
        bias: `(V, 1)` or `(V,)`.
        sample_weight: `(N, 1)` or `(N,)`, a factor for each example's cost.
        num_neg_samples: K, drawn for each example.
        sampler: `"uniform"`, `"log_uniform"` or `"custom_dist"`, or their numbers 0, 1 and 2.
        custom_dist: `(V,)`, the probabilities for `"custom_dist"`.
        custom_neg_classes: the negatives to use.
        seed: other than 0, it gives the same draws at every call.
        is_sparse: give `weight` and `bias` sparse gradients.

    Example:
        >>> input, label, weight = torch.randn(4, 8), torch.tensor([[1], [5], [0], [2]]), torch.randn(20, 8)
        >>> cost, sample_logits, sample_labels = torch_ops.paddle.nce(input, label, weight, num_neg_samples=3)
        >>> cost.shape, sample_labels.shape
        (torch.Size([4, 1]), torch.Size([4, 4]))
    """
    _check(input, label, weight, bias, sample_weight, is_sparse)
    check_draws("num_neg_samples", num_neg_samples, 1)
    check_integer("seed", seed)
    check_choice("sampler", sampler, (*SAMPLERS, 0, 1, 2))
    noise = _sampler_for_one_call(sampler, weight.shape[0], custom_dist, input.device)
    if custom_neg_classes is None:
        generator = torch.Generator(input.device).manual_seed(seed) if seed else None
        negatives = noise.sample((input.shape[0], num_neg_samples), generator=generator)
    else:
        negatives = _given_negatives(custom_neg_classes, input, weight.shape[0])
    return _cost(input, label, weight, bias, sample_weight, noise, negatives, is_sparse)


class NCE(TableModule, FixedState):
    """Paddle's NCE layer. Calling it with `(input, label, sample_weight)` gives `nce`'s cost over K + 1.

    Args:
        num_total_classes: V.
        dim: D.
        num_neg_samples, sampler, custom_dist, is_sparse: as for `nce`.
        seed: other than 0, it starts one stream of draws, so that every step gets new negatives. The
            `state_dict` holds the place in it.
        device, dtype: of `weight` and `bias`.

    Example:
        >>> layer = torch_ops.paddle.NCE(20, 8, num_neg_samples=3)
        >>> layer(torch.randn(4, 8), torch.tensor([[1], [5], [0], [2]])).shape
        torch.Size([4, 1])
    """

    steps: Tensor = fixed_tensor("steps")
    _running = ("steps",)

    def __init__(
        self,
        num_total_classes: int,
        dim: int,
        *,
        num_neg_samples: int = 10,
        sampler: str | int = "uniform",
        custom_dist: Counts | None = None,
        seed: int = 0,
        is_sparse: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(is_sparse)
        check_integer("num_total_classes", num_total_classes, 1)
        check_integer("dim", dim, 1)
        check_draws("num_neg_samples", num_neg_samples, 1)
        check_integer("seed", seed)
        self.num_neg_samples, self.seed = num_neg_samples, seed
        self.weight = nn.Parameter(torch.empty(num_total_classes, dim, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(num_total_classes, 1, device=device, dtype=dtype))
        self._hold({"steps": torch.tensor(0, device="cpu")}, self.weight.device)
        self._recent_calls = RecentCalls()
        self.sampler = _make_sampler(sampler, num_total_classes, custom_dist)
        if not self.weight.is_meta:
            self.sampler.to(self.weight.device)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Starts the weights as Paddle does, and the stream of draws from its beginning."""
        nn.init.xavier_uniform_(self.weight)
        nn.init.zeros_(self.bias)
        self.steps.zero_()

    def _check_state(self, state: State) -> None:
        if not 0 <= state["steps"] < 2**40:
            raise ValueError(f"steps is {int(state['steps'])}")

    def _next_seed(self) -> Tensor:
        self._stop_following()
        steps = self.steps.add_(1)
        return random_bits(steps.new_full((), self.seed), steps)

    def forward(self, input: Tensor, label: Tensor, sample_weight: Tensor | None = None) -> Tensor:
        """`(N, 1)`: the cost of each example, over K + 1."""
        _check(input, label, self.weight, self.bias, sample_weight, self.sparse)
        shape = (input.shape[0], self.num_neg_samples)
        if self.seed:
            stream = self._recent_calls.once(self._next_seed)
            negatives = draw_classes(
                stream, self.sampler.table, self.sampler.distribution, self.sampler.num_classes, shape
            )
        else:
            negatives = self.sampler.sample(shape)
        cost, _, _ = _cost(
            input, label, self.weight, self.bias, sample_weight, self.sampler, negatives, self.sparse
        )
        return cost / (self.num_neg_samples + 1)

    def extra_repr(self) -> str:
        classes, dim = self.weight.shape
        return f"{classes}, {dim}, num_neg_samples={self.num_neg_samples}, seed={self.seed}, is_sparse={self.sparse}"


def _check(
    input: Tensor,
    label: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    sample_weight: Tensor | None,
    sparse: bool,
) -> None:
    check_tensor("input", input, REALS)
    check_table(input, weight, bias, sparse)
    check_tensor("label", label, IDS, input)
    if input.dim() != 2:
        raise ValueError(f"input must have shape (N, D), got {tuple(input.shape)}")
    check_shape(
        "label", label, (input.shape[0], label.shape[-1] if label.dim() == 2 else 1), (input.shape[0],)
    )
    if sample_weight is not None:
        check_tensor("sample_weight", sample_weight, REALS, input)
        check_shape("sample_weight", sample_weight, (input.shape[0], 1), (input.shape[0],))


def _make_sampler(kind: str | int, classes: int, custom_dist: Counts | None) -> PaddleSampler:
    check_choice("sampler", kind, (*SAMPLERS, 0, 1, 2))
    kind = SAMPLERS[kind] if isinstance(kind, int) else kind
    if kind == "uniform":
        return UniformSampler(classes)
    if kind == "log_uniform":
        check_integer("the number of classes of a log_uniform sampler", classes, 2)
        return LogUniformSampler(classes - 1)  # Paddle's never draws the last class.
    if custom_dist is None:
        raise ValueError("custom_dist must be given for the custom_dist sampler, got None")
    sampler = _CustomSampler(custom_dist)
    if sampler.num_classes != classes:
        raise ValueError(f"custom_dist must have shape ({classes},), got ({sampler.num_classes},)")
    return sampler


@outside_the_compiler  # It cannot trace the NumPy that builds a table.
def _sampler_for_one_call(
    kind: str | int, classes: int, custom_dist: Counts | None, device: torch.device
) -> PaddleSampler:
    if custom_dist is None:
        return _formula_sampler(kind, classes, device)
    return _make_sampler(kind, classes, custom_dist).to(device)


@functools.lru_cache(16)
def _formula_sampler(kind: str | int, classes: int, device: torch.device) -> PaddleSampler:
    return _make_sampler(kind, classes, None).to(device)


class _CustomSampler(UnigramSampler):
    """Also keeps the log of `custom_dist`'s sum, since Paddle's cost takes q as given, not normalised."""

    log_total_bits: Tensor = fixed_tensor("log_total_bits")

    def __init__(self, custom_dist: Counts) -> None:
        super().__init__(custom_dist)
        total = as_array("custom_dist", custom_dist).sum(dtype="float64")
        log_total = torch.tensor(math.log(total), dtype=torch.float32, device="cpu")
        self._hold({"alias_table": self.table, "log_total_bits": log_total.view(torch.int32)})

    def _check_state(self, state: State) -> None:
        super()._check_state(state)
        if not state["log_total_bits"].view(torch.float32).abs() < 750:
            raise ValueError("log_total_bits is not the logarithm of a sum")


def _given_negatives(given: Any, input: Tensor, classes: int) -> Tensor:
    if not isinstance(given, Tensor):
        given = torch.from_numpy(as_array("custom_neg_classes", given, of="integers")).to(
            input.device, torch.int64
        )
    check_tensor("custom_neg_classes", given, IDS, input)
    count = max(given.shape[-1], 1) if given.dim() else 1
    check_shape("custom_neg_classes", given, (count,), (input.shape[0], count))
    return checked_ids(given, classes, None, "custom_neg_classes").expand(input.shape[0], count)


def _cost(
    input: Tensor,
    label: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    sample_weight: Tensor | None,
    sampler: PaddleSampler,
    negatives: Tensor,
    sparse: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    classes = weight.shape[0]
    labels = checked_ids(label if label.dim() == 2 else label[:, None], classes, None, "label")
    ids = torch.cat([labels, negatives], 1)
    logits = row_logits(input, ids, weight, bias, may_be_absent=False, sparse=sparse)
    if isinstance(sampler, _CustomSampler):
        log_q = sampler.log_prob(ids) + sampler.log_total_bits.view(torch.float32)
    elif isinstance(sampler, LogUniformSampler):  # The cost gives the last class a chance all the same.
        log_q = ((1 / (ids.to(logits.dtype) + 1)).log1p() / math.log(classes)).log()
    else:
        log_q = logits.new_full((), -math.log(classes))
    # log(o / b). Where q is 0, b is the least normal float32, so that no cost is infinite.
    odds = F.logsigmoid(logits) - (log_q.to(logits.dtype) + math.log(negatives.shape[1])).clamp(min=-87.3)
    true, noise = odds.split([labels.shape[1], negatives.shape[1]], 1)
    cost = softplus(-true).sum(1, keepdim=True) + softplus(noise).sum(1, keepdim=True)
    if sample_weight is not None:
        cost = cost * sample_weight.detach().reshape(-1, 1).to(cost.dtype)
    return cost, logits.detach().sigmoid(), ids
