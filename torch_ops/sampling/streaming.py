"""Frequencies of classes, estimated from the batches as they come."""

import math
import numbers
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.fixed_state import FixedState, State, checksum, fixed_tensor
from .._core.ids import checked_ids, may_look
from .._core.recomputation import RecentCalls
from ..ops.count_classes import ONE, count_classes, decayed
from .samplers import check_num_classes

# A class has stopped occurring once so many of its occurrences are overdue. Two are taken off its count first,
# so that a rare class, whose count is mostly luck, is never given up.
_OVERDUE = 20
_LUCKY = 2


def _checksum(state: State) -> int:
    return checksum(tensor for name, tensor in state.items() if name != "checksum")


class StreamingCounts(FixedState):
    """What `InBatchSampler.streaming` knows of the targets. `ops/count_classes.py` describes the tensors."""

    counts: Tensor = fixed_tensor("counts")
    last_steps: Tensor = fixed_tensor("last_steps")
    total: Tensor = fixed_tensor("total")
    steps: Tensor = fixed_tensor("steps")
    checksum: Tensor = fixed_tensor("checksum")  # of the others, as they were last saved
    _last_absent: tuple[int, Tensor] | None  # `never_drawn`, and the step that it was worked out at
    _running = ("counts", "last_steps", "total", "steps", "checksum")

    def __init__(self, num_classes: int, half_life: float) -> None:
        super().__init__()
        check_num_classes(num_classes)
        if isinstance(half_life, bool) or not isinstance(half_life, numbers.Real):
            raise TypeError(f"half_life must be a number, got {type(half_life).__name__}")
        if not half_life > 0:
            raise ValueError(f"half_life must be positive, got {half_life}")
        self.num_classes: int = int(num_classes)
        self.half_life: float = float(half_life)
        self._rate: float = min(math.log(2) / self.half_life, 100.0)
        self._recent_calls: RecentCalls = RecentCalls()
        self.unshared: list[Tensor] | None = None  # Under `data_parallel`, the targets that other ranks lack.
        zeros = torch.zeros(num_classes, dtype=torch.int64, device="cpu")
        self._hold({name: zeros if name in ("counts", "last_steps") else zeros[0] for name in self._running})

    def _saved_state(self) -> State:
        state = super()._saved_state()
        return state | {"checksum": state["steps"].new_tensor(_checksum(state))}

    def _check_state(self, state: State) -> None:
        if _checksum(state) != state["checksum"]:
            raise ValueError("its counts do not have the checksum that they were saved with")

    def _derived_state(self, state: State) -> State:
        self._last_absent = None
        return {}

    def _recent(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The float32 counts of checked `ids` at this step, and the total."""
        state = self._state_for(ids)
        gaps = state["steps"] - state["last_steps"][ids]
        counts = state["counts"][ids].float() * (gaps.float() * -self._rate).exp()
        return counts / ONE, state["total"].float() / ONE

    def log_prob(self, ids: Tensor) -> Tensor:
        """Finite, since one more occurrence is spread over all classes."""
        counts, total = self._recent(checked_ids(ids, self.num_classes, None, "ids"))
        return ((counts + 1 / self.num_classes) / (total + 1)).log()

    @property
    def never_drawn(self) -> Tensor | None:
        """The classes that have not occurred yet, or have stopped. Before the first target there are none."""
        state = self.fixed_state()
        counts, steps = state["counts"], state["steps"]
        if may_look(steps) and not state["total"]:
            return None
        if may_look(steps) and self._last_absent and self._last_absent[0] == steps:
            return self._last_absent[1]
        expected = (counts.float() / ONE - _LUCKY) * self._rate * (steps - state["last_steps"]).float()
        is_absent = ((counts == 0) | (expected > _OVERDUE)) & (state["total"] > 0)
        if may_look(steps) and not torch.is_inference_mode_enabled():
            self._last_absent = int(steps), is_absent
        return is_absent

    def observe(
        self, target: Tensor, others: Tensor | None, ignore_index: int
    ) -> tuple[Tensor, Tensor | None]:
        """The log frequencies of `target`, which is counted in training mode, and of `others` if given."""

        def log_frequencies() -> tuple[Tensor, Tensor | None]:
            own = self._count(target, ignore_index) if self.training else self._peek(target, ignore_index)
            if others is None:
                return own, None
            counts, total = self._recent(others)
            return own, (counts / total.clamp(min=1)).log()

        return self._recent_calls.once(log_frequencies) if self.training else log_frequencies()

    def _count(self, target: Tensor, ignore_index: int) -> Tensor:
        self._stop_following()
        state = self._state_for(target)
        counts, last_steps = state["counts"], state["last_steps"]
        if self.unshared is not None:
            self.unshared.append(target.masked_fill(target == ignore_index, -1).flatten())
        return count_classes(
            target, counts, last_steps, state["total"], state["steps"], self._rate, ignore_index
        )

    def add(self, ids: Tensor) -> None:
        """Counts checked targets of other processes, as part of the last step."""
        state, self._last_absent = self.fixed_state(), None
        counts, last_steps, steps = state["counts"], state["last_steps"], state["steps"]
        counts[ids] = decayed(counts[ids], steps - last_steps[ids], self._rate)
        last_steps[ids] = steps
        counts.index_add_(0, ids, torch.full_like(ids, ONE))
        state["total"].add_(ONE * len(ids))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"unshared": None, "_last_absent": None}

    def _peek(self, target: Tensor, ignore_index: int) -> Tensor:
        ids = checked_ids(target, self.num_classes, ignore_index, "target")
        counts, total = self._recent(ids.clamp(min=0))
        return torch.where(ids < 0, 0, (counts.clamp(min=1) / total.clamp(min=ids.numel())).log())

    def resized(self, num_classes: int) -> "StreamingCounts":
        other, state = StreamingCounts(num_classes, self.half_life), dict(self.fixed_state())
        for name in ("counts", "last_steps"):
            state[name] = F.pad(state[name], (0, num_classes - self.num_classes))
        if num_classes < self.num_classes:
            state["total"] = decayed(state["counts"], state["steps"] - state["last_steps"], self._rate).sum()
        other._hold(state, state["steps"].device)
        return other

    def extra_repr(self) -> str:
        return f"half_life={self.half_life:g}"
