"""Keeps trees, sampling tables and boundaries from tools that take every buffer for numbers to average or cast.

Each such tensor exists in up to three forms:

- The *own* one, which operators read, is a plain attribute.
- A *stand-in* is the buffer under its name, so that loaders and wrappers know its key and its device. It holds
  a checksum as 32 zeros and ones, which come through any averaging or cast. If `DistributedDataParallel` or
  `AveragedModel` copies in that of other state, the weights no longer belong to this one, and it is refused.
- A *lent* copy goes into `state_dict`, where `torch.distributed.checkpoint` loads in place.

Each form has one version counter, so a call sees in constant time whether anything was written.

Counters that a module advances by itself are held in the same way. An averaged copy never trains, so when its
stand-ins are written it takes them over from the module that it was copied from.
"""

import inspect
import weakref
import zlib
from collections.abc import Callable, Iterable, Mapping
from types import FrameType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from .private import is_exporting, is_under_torch_func, run_while_tracing, version_of

State = dict[str, Tensor]

_STAND_IN_SHAPE = (1, 1, 32)  # No state has three dimensions.


def checksum(tensors: Iterable[Tensor]) -> int:
    total = 0
    for tensor in tensors:
        total = zlib.crc32(tensor.contiguous().numpy(force=True).data, total)
    return total


def fixed_tensor(name: str) -> Any:
    """A property of a `FixedState` that gives one of its tensors."""

    def get(self: "FixedState") -> Tensor:
        if self._offered and name not in self._offered and not self._fault:
            return self._in_use[name]  # A loader is halfway, and looks at what it will replace next.
        return self.fixed_state()[name]

    return property(get)


class _Link:
    """Lets a deep copy of a module see the running tensors of the original. A pickle sees none."""

    tensors: State

    def __init__(self) -> None:
        self.tensors = {}

    def __deepcopy__(self, memo: Any) -> "_Link":
        return self

    def __reduce__(self) -> Any:
        return _Link, ()


class _Watched:
    """Copies of tensors that share one version counter."""

    def __init__(self, tensors: Mapping[str, Tensor], device: torch.device) -> None:
        with torch.inference_mode(False):
            self.counter = torch.empty(0, device=device)
            self.tensors = {name: self.counter.detach() for name in tensors}
            for name, tensor in tensors.items():
                self.tensors[name].data = _copy(tensor, device)
        self.mark_as_seen()

    def mark_as_seen(self) -> None:
        self.seen = version_of(self.counter)

    def was_written(self) -> bool:
        return version_of(self.counter) != self.seen

    def take(self, tensors: Mapping[str, Tensor], device: torch.device) -> "_Watched":
        """In place if they fit, so that a captured graph or an earlier `state_dict` follows."""
        if device != self.counter.device or _layout(tensors) != _layout(self.tensors):
            return _Watched(tensors, device)
        for name, tensor in tensors.items():
            self.tensors[name].copy_(tensor)
        self.mark_as_seen()
        return self


def _copy(tensor: Tensor, device: torch.device) -> Tensor:
    is_unsupported = tensor.dtype == torch.float64 and device.type == "mps"
    place = "cpu" if is_unsupported else device
    return tensor.detach().to(place, copy=True, memory_format=torch.contiguous_format)


def _layout(tensors: Mapping[str, Tensor]) -> dict[str, tuple[torch.Size, torch.dtype]]:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}


def _on_host(tensors: Mapping[str, Tensor]) -> State:
    return {name: tensor.detach().cpu() for name, tensor in tensors.items()}


def _uncast(name: str, saved: Tensor, dtype: torch.dtype) -> Tensor:
    """`saved` in its proper `dtype`, unless a cast may have rounded it."""
    if saved.dtype != dtype and (saved.is_floating_point() or saved.is_complex()):
        is_exact = (saved.real.abs() < 2 / torch.finfo(saved.dtype).eps) & (saved == saved.real.round())
        if dtype.is_floating_point or not is_exact.all():
            raise ValueError(f"{name} was cast from {dtype} to {saved.dtype}")
    return saved.real.to(dtype)


def _is_rounded_copy(saved: Tensor, own: Tensor) -> bool:
    """Whether averaging `own` with itself in float32 could have given `saved`."""
    slack = 0 if own.is_floating_point() else 1
    return saved.shape == own.shape and torch.allclose(saved.real.double(), own.double(), 1e-6, slack)


def _is_unset_memory(value: Tensor, assigner: FrameType) -> bool:
    """Whether `from_pretrained` made `value` for a missing key.

    Its contents cannot tell, since freed memory may still hold the valid state of another module.
    """
    is_from_pretrained = assigner.f_globals.get("__name__") == "transformers.modeling_utils"
    return is_from_pretrained and not getattr(value, "_is_hf_initialized", False)


_MODULES: "weakref.WeakSet[FixedState]" = weakref.WeakSet()


@run_while_tracing
def _settle_all() -> None:
    """Compiled code cannot look for writes. An argument here would tie that code to one module."""
    for module in [] if is_exporting() else list(_MODULES):
        module._settle()


class FixedState(nn.Module):
    """A module with tensors that are saved and moved as buffers are, but never averaged, cast or emptied.

    A subclass calls `_hold` when it is built, names each tensor by `fixed_tensor`, and defines `_check_state`.
    """

    # Tensors that the module itself advances in place, among them "steps". No checksum covers them.
    _running: ClassVar[tuple[str, ...]] = ()
    _has_fixed_shapes: ClassVar[bool] = True
    _original: _Link | None = None

    def _check_state(self, state: State) -> None:
        """Raises ValueError with the reason, unless these host tensors are state that this class could build."""
        raise NotImplementedError

    def _derived_state(self, state: State) -> State:
        """Further tensors for `fixed_state`, which follow from these host tensors and are not saved."""
        return {}

    def _saved_dtype(self, name: str, saved: Tensor) -> torch.dtype:
        return self._in_use[name].dtype

    def reset_parameters(self) -> None:
        """There is nothing to reset. FSDP calls this on every module that has buffers."""

    def fixed_state(self) -> State:
        """The tensors by name, with the derived ones. Raises ValueError if they were damaged."""
        if is_compiling():
            if is_dynamo_compiling():
                _settle_all()
            if self._fault:
                raise ValueError(self._fault)
            return self._in_use
        anchor: Any = self._buffers[self._first_name]
        stand_ins, own, lent = self._counters
        stamp = (id(anchor), anchor.is_cpu, version_of(stand_ins), version_of(own), version_of(lent))
        if stamp == self._stamp:
            return self._in_use
        if is_under_torch_func():  # Tensors that are made here must not outlive the transform.
            state = self._in_use | self._swapped_in()
            fault = self._fault or self._foreign_checksum()
        else:
            self._settle()
            state, fault = self._in_use, self._fault
        if fault:
            raise ValueError(fault)
        return state

    def _state_for(self, input: Tensor, name: str = "target") -> State:
        """`fixed_state`, for a call on `input`."""
        state = self.fixed_state()
        if input.device == self._device:
            return state
        if input.is_meta:
            return {key: tensor.to("meta") for key, tensor in state.items()}
        raise ValueError(
            f"{name} must be on device {self._device}, as the {type(self).__name__} is, got {input.device}"
        )

    def _stop_following(self) -> None:
        """To be called before the running tensors advance."""
        if not is_compiling() and self._original:
            self._original = None

    def _hold(self, state: Mapping[str, Tensor], device: torch.device | str | None = None) -> None:
        """Makes copies of `state` the module's own. In place of the meta device, they are kept on the CPU."""
        device = torch.empty(0, device=device or "cpu").device
        device = torch.device("cpu") if device.type == "meta" else device
        fixed = {name: tensor for name, tensor in state.items() if name not in self._running}
        self._own: _Watched = (
            self._own.take(fixed, device) if "_own" in vars(self) else _Watched(fixed, device)
        )
        with torch.inference_mode(False):
            running = {name: _copy(state[name], device) for name in self._running}
        self._link: _Link = vars(self).get("_link") or _Link()
        self._link.tensors = running
        self._names, self._first_name, self._device = tuple(state), next(iter(state)), device
        self._own_state = self._with_derived(self._own.tensors | running, device)
        self._in_use = self._own_state
        total = checksum(fixed.values())
        self._checksum = torch.tensor(
            [[[float(total >> bit & 1) for bit in range(32)]]], device="cpu"
        ).float()
        self._stand_ins = _Watched(dict.fromkeys(state, self._checksum), device)
        self._buffers.update(self._stand_ins.tensors)
        is_lent = "_lent" in vars(self) and self._lent.tensors
        self._lent: _Watched = (
            self._lent.take(self._saved_state(), device) if is_lent else _Watched({}, device)
        )
        self._offered: State = {}
        self._fault = ""
        self._has_compared_checksums = False
        _MODULES.add(self)
        self._renew_stamp()

    def _with_derived(self, state: State, device: torch.device) -> State:
        with torch.inference_mode(False), torch.device("cpu"):
            derived = self._derived_state(_on_host(state))
            return state | {name: tensor.to(device) for name, tensor in derived.items()}

    def _saved_state(self) -> State:
        return {name: self._in_use[name] for name in self._names}

    def _renew_stamp(self) -> None:
        anchor: Any = self._buffers[self._first_name]
        self._anchor = anchor  # Held, so that no other tensor gets its id.
        self._counters = (self._stand_ins.counter, self._own.counter, self._lent.counter)
        stamp = (id(anchor), anchor.is_cpu, *map(version_of, self._counters))
        self._stamp = None if self._fault or self._offered else stamp

    def _settle(self) -> None:
        """Takes in whatever was written since the last call, or notes in `_fault` why it cannot be used."""
        anchor: Any = self._buffers[self._first_name]
        device = self._device if anchor is None or anchor.is_meta else anchor.device
        if self._lent.was_written():
            self._lent.mark_as_seen()
            self._offer(self._lent.tensors)
        try:
            if self._fault:
                pass
            elif self._offered:
                self._hold(self._accepted(self._offered), device)
            elif self._own.was_written():
                self._hold(self._checked(self._saved_state()), device)
            elif newer := self._newer_in_original():
                self._hold(self._saved_state() | newer, device)
            elif swapped := self._swapped_in():
                self._in_use = self._with_derived(self._borrowed(swapped, device), device)
            else:
                self._in_use, self._fault = self._own_state, self._foreign_checksum()
                if not self._fault and device != self._device:  # FSDP moves only what it sees.
                    self._hold(self._saved_state(), device)
        except ValueError as error:
            self._fault = str(error)
        self._renew_stamp()

    def _newer_in_original(self) -> State:
        theirs = self._original.tensors if self._original and self._stand_ins.was_written() else {}
        return theirs if theirs and int(theirs["steps"]) > int(self._in_use["steps"]) else {}

    def _swapped_in(self) -> State:
        """State that `functional_call` or accelerate has put in the place of the stand-ins."""
        buffers = ((name, self._buffers[name]) for name in self._names)
        return {
            name: buffer
            for name, buffer in buffers
            if buffer is not None and buffer.shape != _STAND_IN_SHAPE and not buffer.is_meta
        }

    def _borrowed(self, swapped: State, device: torch.device) -> State:
        state = {name: _copy(tensor, device) for name, tensor in self._accepted(swapped).items()}
        return state | {name: swapped.get(name, self._own_state[name]) for name in self._running}

    def _foreign_checksum(self) -> str:
        anchor: Any = self._buffers[self._first_name]
        if anchor is None or anchor.is_meta or anchor.shape != _STAND_IN_SHAPE:
            return ""
        if self._has_compared_checksums and not anchor.is_cpu:  # DDP writes at every step, and this waits.
            return ""
        self._has_compared_checksums = True
        is_same = ((anchor.cpu() - self._checksum).abs() < 0.5).all()
        if torch.func.debug_unwrap(is_same).all():
            return ""
        return (
            f"this {type(self).__name__} is damaged: its buffers were overwritten, as by those of another one. "
            "Build it alike in every process and averaged copy, or copy it by load_state_dict or data_parallel."
        )

    def _checked(self, state: State, prefix: str = "") -> State:
        try:
            state = {
                name: _uncast(name, saved, self._saved_dtype(name, saved))
                for name, saved in _on_host(state).items()
            }
            for name, saved in state.items():
                if self._has_fixed_shapes and saved.shape != self._own_state[name].shape:
                    raise ValueError(f"{name} has shape {tuple(saved.shape)}")
            with torch.device("cpu"):
                self._check_state(state)
        except ValueError as error:
            raise ValueError(
                f"the state of this {type(self).__name__} is damaged: {error}. Do not cast, edit or average "
                f"{', '.join(prefix + name for name in self._names)}; take them from an intact checkpoint."
            ) from None
        return state

    def _accepted(self, offered: State, prefix: str = "") -> State:
        """The state after loading `offered`. A copy of the own state that was rounded has no effect."""
        own = _on_host(self._saved_state())
        try:
            return self._checked(own | offered, prefix)
        except ValueError:
            if not all(_is_rounded_copy(saved, own[name]) for name, saved in _on_host(offered).items()):
                raise
        return self._checked(own, prefix) if self._own.was_written() else own

    def _state_after_loading(self, state_dict: Mapping[str, Any], prefix: str) -> State:
        """Raises ValueError if the entries under `prefix` are damaged."""
        entries = self._entries(state_dict, prefix)
        return self._accepted(entries, prefix) if len(entries) == len(self._names) else self._in_use

    def _entries(self, state_dict: Mapping[str, Any], prefix: str) -> State:
        saved = {name: state_dict.get(prefix + name) for name in self._names}
        return {
            name: tensor
            for name, tensor in saved.items()
            if isinstance(tensor, Tensor)
            and not tensor.is_meta
            and (tensor.shape == self._own_state[name].shape or not self._has_fixed_shapes)
        }

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *args: Any
    ) -> None:
        entries, device = self._entries(state_dict, prefix), self._device
        if len(entries) == len(self._names):
            if local_metadata.get("assign_to_params_buffers"):
                device = entries[self._first_name].device
            elif not self._anchor.is_meta:
                device = self._anchor.device
            self._hold(self._accepted(entries, prefix), device)
        elif entries:  # Some loaders go key by key, so a part is judged at the next call.
            self._offer(entries)
        # PyTorch reports the keys that are missing, or of another shape.
        state_dict = dict(state_dict)
        for name in self._names:
            if name in entries or getattr(state_dict.get(prefix + name), "is_meta", False):
                state_dict[prefix + name] = self._buffers[name]
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if is_compiling():
            return
        self._settle()
        # State that was refused is passed on, so that saving does not make it look whole.
        self._lent = self._lent.take(self._saved_state() | self._offered, self._device)
        self._renew_stamp()
        destination.update((prefix + name, tensor) for name, tensor in self._lent.tensors.items())

    def _offer(self, entries: State) -> None:
        self._offered = self._offered | {name: saved.detach().clone() for name, saved in entries.items()}
        self._fault = ""
        self._renew_stamp()

    def __setattr__(self, name: str, value: Any) -> None:
        """Hugging Face's `from_pretrained` assigns what it has loaded, and unset memory for a missing key."""
        if name not in vars(self).get("_names", ()):
            return super().__setattr__(name, value)
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
        if value is self._buffers[name] or value.is_meta:
            return None
        if _is_unset_memory(value, assigner=inspect.stack(context=0)[1].frame):
            return self._restore(self._saved_state(), value.device, self._offered, self._fault)
        self._offer({name: value})
        if len(self._offered) == len(self._names):
            offered, self._offered = self._offered, {}
            self._hold(self._accepted(offered), value.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Of a move, a cast or `to_empty`, only the change of device reaches the state."""
        self._settle()
        buffers = {name: self._buffers[name] for name in self._names}
        self._buffers.update({name: stand_in.clone() for name, stand_in in self._stand_ins.tensors.items()})
        super()._apply(fn, recurse)
        device = self._buffers[self._first_name].device  # type: ignore[union-attr]
        self._buffers.update(buffers)
        if device.type != "meta" and device != self._device:
            self._restore(self._saved_state(), device, self._offered, self._fault)
        return self

    def _restore(self, state: State, device: torch.device, offered: State, fault: str) -> None:
        self._hold(state, device)
        self._offered, self._fault = offered, fault
        self._renew_stamp()

    def train(self, mode: bool = True) -> Any:
        self._settle()  # Compiled code does not look for itself.
        return super().train(mode)

    def __getstate__(self) -> dict[str, Any]:
        self._settle()
        state = {name: value for name, value in super().__getstate__().items() if name not in _REBUILT}
        return state | {"_buffers": self._buffers | self._saved_state(), "_original": self._link}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        tensors = {name: state["_buffers"][name] for name in state.get("_names", state["_buffers"])}
        device = next(iter(tensors.values())).device
        self._restore(tensors, device, state.get("_offered", {}), state.get("_fault", ""))


_REBUILT = ("_own", "_own_state", "_in_use", "_stand_ins", "_lent", "_anchor", "_counters", "_stamp", "_link")
