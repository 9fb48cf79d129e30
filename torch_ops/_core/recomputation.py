"""Lets a module whose calls advance its state give the same results when activation checkpointing repeats one."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.compiler import is_compiling
from torch.utils.module_tracker import ModuleTracker

ResultT = TypeVar("ResultT")

_TRACKER = ModuleTracker()  # It is never entered, and only tells whether a backward pass is running.
_CALLS_KEPT = 1024


class RecentCalls:
    """The results of the last calls, each under a ticket from PyTorch's random state.

    Checkpointing restores that state before it repeats a call, so the repeat draws the same ticket.
    """

    def __init__(self) -> None:
        self._results: dict[int, Any] = {}
        self._calls_since_backward = 0
        self._is_in_backward = False

    def __reduce__(self) -> Any:
        return RecentCalls, ()

    def once(self, advance: Callable[[], ResultT]) -> ResultT:
        """`advance()`, or inside a backward pass what it gave in the call that is being repeated."""
        if is_compiling():
            return advance()
        ticket = int(torch.randint(2**63 - 1, (), device="cpu"))
        if _TRACKER.is_bw:
            self._is_in_backward = True
            return self._repeated(ticket)
        self._calls_since_backward = 1 if self._is_in_backward else self._calls_since_backward + 1
        self._is_in_backward = False
        result = advance()
        self._results.pop(ticket, None)
        self._results[ticket] = result
        if len(self._results) > _CALLS_KEPT:
            del self._results[next(iter(self._results))]
        return result

    def _repeated(self, ticket: int) -> Any:
        if ticket in self._results:
            return self._results[ticket]
        if self._calls_since_backward == 1:
            return next(reversed(self._results.values()))
        raise RuntimeError(
            "activation checkpointing repeats a call that cannot be told from the others. Leave "
            f"preserve_rng_state=True, and make at most {_CALLS_KEPT} calls before a backward pass."
        )
