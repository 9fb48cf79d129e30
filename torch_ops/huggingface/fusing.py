"""Wraps a model's `forward`, so that with labels its output layer gives the stand-ins of deferred.py."""

import copy
import functools
import inspect
import threading
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from .deferred import HeadInput, Logits, Refusal

Model = TypeVar("Model", bound=nn.Module)


class _Call(threading.local):
    """This thread's call with labels. Another thread may be generating from the same model."""

    is_running = False
    has_deferred = False


_call = _Call()


def fuse_loss(model: Model) -> Model:
    """Makes a Hugging Face causal language model compute its loss without building the logits, in place.

    A call with `labels` then gives the model's own loss, through `linear_cross_entropy`, and None as `logits`.
    Scales and caps on the logits, auxiliary losses and `num_items_in_batch` are the model's. Calls without
    labels, `generate`, ties, `resize_token_embeddings` and `save_pretrained` are as before.

    Args:
        model: a `transformers` model with an output layer, or a peft or DDP model around one.

    Returns:
        `model`.

    Raises:
        ValueError: if the model's loss needs the logits for something else. The model is then as it was.

    Example:
        >>> import transformers
        >>> config = transformers.GPT2Config(vocab_size=60_000, n_embd=8, n_layer=1, n_head=1)
        >>> model = torch_ops.huggingface.fuse_loss(transformers.GPT2LMHeadModel(config))
        >>> ids = torch.randint(60_000, (2, 16))
        >>> output = model(ids, labels=ids)
        >>> round(output.loss.item()), output.logits
        (11, None)
    """
    inner = _language_model(model)
    if getattr(inner.forward, "is_fused", False):
        return model
    if "forward" in vars(inner):  # Accelerate has wrapped it, and the class's is no longer looked up.
        wrapped = inner.forward
        inner.forward = types.MethodType(
            _fused(type(inner), lambda _, *args, **kwargs: wrapped(*args, **kwargs)), inner
        )
    else:
        _try_once(inner)
        inner.__class__ = _fused_class(inner.__class__)
    return model


def _language_model(model: nn.Module) -> Any:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    # A wrapper such as peft's passes attributes on, so it is the class that is asked.
    inner: Any = next(
        (part for part in model.modules() if hasattr(type(part), "get_output_embeddings")), None
    )
    if inner is None or inner.get_output_embeddings() is None or "labels" not in _parameters(type(inner)):
        raise ValueError(
            "model must be a Hugging Face language model that has an output layer and takes labels, as from "
            f"AutoModelForCausalLM, got a {type(model).__name__}"
        )
    return inner


def _parameters(kind: Any) -> list[str]:
    return list(inspect.signature(kind.forward).parameters)[1:]


def _try_once(model: Any) -> None:
    """Refuses a model now rather than at its first step, if it can run here and on tokens alone."""
    # On a twin with the same tensors, since a call can change a model: a short one changes BigBird's attention.
    shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    try:
        twin = copy.deepcopy(model, shared).eval()
        ids = torch.ones(1, 4, dtype=torch.int64, device=model.device)
        with torch.no_grad():
            _run_deferred(twin, twin.forward, input_ids=ids, labels=ids)
    except Exception as error:  # It may need a GPU, its shards or an image. Each call makes the same checks.
        if isinstance(error, Refusal):
            raise
        if isinstance(error, TypeError) and Logits.__name__ in str(error):  # an operator that they lack
            raise Refusal(str(error)) from error


@functools.cache
def _fused_class(kind: Any) -> type:
    """A subclass under the same name, which `save_pretrained` records and transformers' registries go by."""

    def reduce(model: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new_fused, (kind,), model.__getstate__()

    members = {"forward": _fused(kind, kind.forward), "__reduce_ex__": reduce}
    members |= {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(kind.__name__, (kind,), members)


def _new_fused(kind: type) -> nn.Module:
    return object.__new__(_fused_class(kind))


def _fused(kind: Any, forward: Callable[..., Any]) -> Callable[..., Any]:
    position = _parameters(kind).index("labels")

    @functools.wraps(kind.forward)  # Trainer and generate read the signature.
    def fused(model: Any, *args: Any, **kwargs: Any) -> Any:
        if (args[position] if position < len(args) else kwargs.get("labels")) is None:
            return forward(model, *args, **kwargs)
        return _run_deferred(model, forward, model, *args, **kwargs)

    fused.is_fused = True  # type: ignore[attr-defined]
    return fused


def _run_deferred(model: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _hook_output_layers(model.get_output_embeddings())  # Resizing or peft may have replaced them.
    _call.is_running = True
    _call.has_deferred = False
    try:
        output = forward(*args, **kwargs)
    finally:
        _call.is_running = False
    if not _call.has_deferred:
        raise Refusal("its logits do not come from calling an nn.Linear in get_output_embeddings()")
    if isinstance(output, tuple):
        return tuple(None if isinstance(value, Logits) else value for value in output)
    return type(output)(**{name: value for name, value in output.items() if not isinstance(value, Logits)})


def _hook_output_layers(head: nn.Module) -> None:
    """Those with an output per class: the layer itself, or in peft's wrapper also a copy or an adapter's."""
    layers = [layer for layer in head.modules() if isinstance(layer, nn.Linear)]
    for layer in layers:
        if layer.out_features == layers[0].out_features and not hasattr(layer, "defers_for_fuse_loss"):
            layer.register_forward_pre_hook(_defer)
            layer.defers_for_fuse_loss = True  # type: ignore[assignment]


def _defer(layer: nn.Module, args: tuple[Any, ...]) -> tuple[HeadInput] | None:
    if not _call.is_running:
        return None
    _call.has_deferred = True
    return (HeadInput(args[0]),)
