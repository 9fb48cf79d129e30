"""Every public call that a training or serving loop repeats, beside the same in plain PyTorch, at odd sizes."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_ops
from torch_ops import Candidates, paddle

from . import plain_losses as plain
from .bench_bucketize import plain_buckets, plain_embedding, plain_interpolation
from .harness import Settings

FEATURES, CLASSES = 88, 20_011
OWN_NEGATIVES, SHARED_NEGATIVES = 13, 333


@dataclasses.dataclass(frozen=True)
class Variant:
    shape: tuple[int, ...] = (222,)  # of the examples
    dtype: torch.dtype = torch.float32
    autocast: bool = False
    compiled: bool = False

    @property
    def sparse(self) -> bool:
        return not self.compiled  # The compiler has no sparse gradients.

    @property
    def factory(self) -> dict[str, Any]:
        return dict(device=Settings.device, dtype=self.dtype)

    def leaf(self, *shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape, **self.factory) * scale).requires_grad_()

    def ids(self, *shape: int, limit: int = CLASSES) -> Tensor:
        return plain.draw(plain.zipf(limit).cumsum(0), *shape)


class Pair(NamedTuple):
    name: str
    ours: Callable[[], Any]
    plain: Callable[[], Any]
    leaves: Sequence[Tensor] = ()  # with any, the backward pass is timed too
    agree: bool = True  # false where the two draw different numbers or are different models


def _rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2)


def _sampled_sigmoid(
    input: Tensor, target: Tensor, weight: Tensor, bias: Tensor, negatives: Tensor, sparse: bool
) -> Tensor:
    """With shared negatives whose counts are 1."""
    ids, sizes = torch.cat([target, negatives]), [len(target), len(negatives)]
    target_rows, noise_rows = F.embedding(ids, weight, sparse=sparse).split(sizes)
    target_bias, noise_bias = F.embedding(ids, bias, sparse=sparse).squeeze(1).split(sizes)
    noise = F.softplus(torch.addmm(noise_bias, input, noise_rows.t())) * (negatives != target[:, None])
    return (F.softplus(-(input * target_rows).sum(1) - target_bias) + noise.sum(1)).mean()


def losses(variant: Variant) -> Iterator[Pair]:
    """Each loss as a function, and as a head that also draws its negatives."""
    input, target, sparse = (
        variant.leaf(*variant.shape, FEATURES),
        variant.ids(*variant.shape),
        variant.sparse,
    )
    weight, bias = variant.leaf(CLASSES, FEATURES, scale=FEATURES**-0.5), variant.leaf(CLASSES, 1, scale=0.1)
    leaves, labels, log_counts = [input, weight, bias], target.flatten(), bias.new_zeros(CLASSES)

    def as_head(make: Any, baseline: Callable[[], Tensor], **options: Any) -> Pair:
        head = make(FEATURES, CLASSES, **options, **variant.factory)
        return Pair(
            make.__name__, partial(head, input, target), baseline, [*leaves, *head.parameters()], agree=False
        )

    def tree() -> Tensor:
        return plain.hsigmoid(_rows(input), labels, weight, bias, sparse)

    yield Pair(
        "hsigmoid_loss",
        partial(torch_ops.hsigmoid_loss, input, target, weight, bias, sparse=sparse),
        tree,
        leaves,
    )
    yield as_head(torch_ops.HierarchicalSigmoid, tree, sparse=sparse)
    yield Pair(
        "paddle.hsigmoid_loss",
        lambda: paddle.hsigmoid_loss(
            _rows(input), labels[:, None], CLASSES + 1, weight, bias, is_sparse=sparse
        ).mean(),
        tree,
        leaves,
        agree=False,
    )

    def sampled(kind: str, negatives: Tensor | torch.Size) -> Tensor:
        ids = (
            negatives
            if isinstance(negatives, Tensor)
            else torch.randint(CLASSES, negatives, device=input.device)
        )
        if kind == "sigmoid":
            return _sampled_sigmoid(_rows(input), labels, weight, bias, ids, sparse)
        return plain.sampled(
            kind, _rows(input), labels, weight, bias, _rows(ids) if ids.dim() > 1 else ids, log_counts, sparse
        )

    own, shared = variant.ids(*variant.shape, OWN_NEGATIVES), variant.ids(SHARED_NEGATIVES)
    objectives: list[tuple[str, Any, Any, Tensor]] = [
        ("nce", torch_ops.nce_loss, torch_ops.NCE, shared),
        ("softmax", torch_ops.sampled_softmax_loss, torch_ops.SampledSoftmax, shared),
        ("negative", torch_ops.negative_sampling_loss, torch_ops.NegativeSampling, own),
        ("sigmoid", torch_ops.sampled_sigmoid_loss, torch_ops.SampledSigmoid, shared),
    ]
    for kind, function, make, negatives in objectives:
        ours = partial(function, input, target, weight, bias, Candidates(negatives), sparse=sparse)
        yield Pair(function.__name__, ours, partial(sampled, kind, negatives), leaves)
        yield as_head(
            make, partial(sampled, kind, negatives.shape), num_negatives=negatives.shape[-1], sparse=sparse
        )

    if variant.dtype.itemsize > 2:  # Paddle's NCE takes no halves.
        options: dict[str, Any] = dict(num_neg_samples=OWN_NEGATIVES, is_sparse=sparse)
        layer, drawing = (
            paddle.NCE(CLASSES, FEATURES, **options, **variant.factory),
            partial(sampled, "nce", own.shape),
        )
        yield Pair(
            "paddle.nce",
            lambda: paddle.nce(_rows(input), labels[:, None], weight, bias, **options)[0].mean(),
            drawing,
            leaves,
            agree=False,
        )
        yield Pair(
            "paddle.NCE",
            lambda: layer(_rows(input), labels[:, None]).mean(),
            drawing,
            [*leaves, *layer.parameters()],
            agree=False,
        )
    yield Pair(
        "sampled_logits",
        partial(torch_ops.sampled_logits, input, own, weight, bias, sparse=sparse),
        lambda: plain.lookup_logits(_rows(input), _rows(own), weight, bias, sparse),
        leaves,
    )

    def logits() -> Tensor:
        return F.linear(_rows(input), weight, bias[:, 0]).to(
            torch.promote_types(variant.dtype, torch.float32)
        )

    def exact() -> Tensor:
        return F.cross_entropy(logits(), labels)

    yield Pair(
        "linear_cross_entropy",
        lambda: torch_ops.linear_cross_entropy(input, weight, target, linear_bias=bias[:, 0]),
        exact,
        leaves,
    )
    yield as_head(torch_ops.FullSoftmax, exact)
    yield Pair(
        "linear_log_probs",
        lambda: torch_ops.linear_log_probs(input, weight, own, linear_bias=bias[:, 0])[0],
        lambda: logits().log_softmax(1).gather(1, _rows(own)),
        leaves,
    )
    index = torch_ops.TopKIndex(weight.detach(), bias.detach()[:, 0])
    yield Pair(
        "topk_logits", lambda: torch_ops.topk_logits(input, weight, bias, 7)[0], lambda: logits().topk(7)[0]
    )
    yield Pair("TopKIndex", lambda: index(input, 7)[0], lambda: logits().topk(7)[0])


def _head_methods(variant: Variant, make: Any) -> Iterator[Pair]:
    """Against `nn.Linear`. The heads' own tests show that they agree."""
    input, target = variant.leaf(*variant.shape, FEATURES), variant.ids(*variant.shape)
    head, linear = make(FEATURES, CLASSES, **variant.factory), nn.Linear(FEATURES, CLASSES, **variant.factory)
    methods: dict[str, tuple[tuple[Any, ...], Callable[[Tensor], Tensor]]] = {
        "logits": ((), lambda logits: logits),
        "log_prob": ((), lambda logits: logits.log_softmax(1)),
        "nll": ((target,), lambda logits: F.cross_entropy(logits, target.flatten(), reduction="none")),
        "predict": ((), lambda logits: logits.argmax(1)),
        "topk": ((7,), lambda logits: logits.log_softmax(1).topk(7)[0]),
        "rank": ((target,), lambda logits: (logits >= logits.gather(1, target.view(-1, 1))).sum(1) - 1),
        "sample": ((), lambda logits: torch.multinomial(logits.softmax(1), 1)),
    }
    if make is torch_ops.HierarchicalSigmoid:
        del methods["logits"]
    if make is torch_ops.SampledSigmoid:
        del methods["sample"]

    def baseline(finish: Callable[[Tensor], Tensor]) -> Tensor:
        return finish(linear(_rows(input)))

    for method, (arguments, finish) in methods.items():
        ours = partial(getattr(head, method), input, *arguments)
        yield Pair(f"{make.__name__}.{method}", ours, partial(baseline, finish), agree=False)


def inference(variant: Variant) -> Iterator[Pair]:
    # NCE and FullSoftmax run the code of SampledSoftmax here.
    for make in (
        torch_ops.HierarchicalSigmoid,
        torch_ops.SampledSoftmax,
        torch_ops.NegativeSampling,
        torch_ops.SampledSigmoid,
    ):
        yield from _head_methods(variant, make)


def samplers(variant: Variant) -> Iterator[Pair]:
    """Drawing negatives with their log counts, against a search of the cumulative distribution."""
    target, probabilities = variant.ids(*variant.shape), plain.zipf(CLASSES)
    cumulative, log_counts = probabilities.cumsum(0), (probabilities * SHARED_NEGATIVES).log().float()

    def baseline() -> Tensor:
        return log_counts[torch.cat([target.flatten(), plain.draw(cumulative, SHARED_NEGATIVES)])]

    uniform = torch_ops.UniformSampler(CLASSES)
    for name, sampler in {
        "UniformSampler": uniform,
        "LogUniformSampler": torch_ops.LogUniformSampler(CLASSES),
        "UnigramSampler": torch_ops.UnigramSampler(probabilities),
        "InBatchSampler": torch_ops.InBatchSampler(probabilities, uniform),
        "InBatchSampler.streaming": torch_ops.InBatchSampler.streaming(CLASSES, uniform),
    }.items():
        yield Pair(
            name,
            partial(sampler.to(target.device).candidates, target, SHARED_NEGATIVES),
            baseline,
            agree=False,
        )


def _gru_unit(input: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    size = hidden.shape[1]
    gate_weight, candidate_weight = weight.flatten().split([2 * size * size, size * size])
    gates, candidate = (input + bias).split([2 * size, size], 1)
    update, reset = torch.addmm(gates, hidden, gate_weight.view(size, -1)).sigmoid().chunk(2, 1)
    candidate = torch.addmm(candidate, reset * hidden, candidate_weight.view(size, -1)).tanh()
    return candidate + update * (hidden - candidate)


def recurrent(variant: Variant, size: int = 75) -> Iterator[Pair]:
    """To the layer, 2-D input is one sequence."""
    input = variant.leaf(*variant.shape, FEATURES)
    hidden = variant.leaf(len(_rows(input)), size)
    layer, theirs = (
        make(FEATURES, size, batch_first=True, **variant.factory) for make in (torch_ops.GRU, nn.GRU)
    )
    cell, their_cell = (make(FEATURES, size, **variant.factory) for make in (torch_ops.GRUCell, nn.GRUCell))
    theirs.load_state_dict(layer.state_dict())
    their_cell.load_state_dict(cell.state_dict())
    yield Pair(
        "GRU",
        lambda: layer(input)[0],
        lambda: theirs(input)[0],
        [input, *layer.parameters(), *theirs.parameters()],
    )
    yield Pair("GRU without gradients", lambda: layer(input)[0], lambda: theirs(input)[0])
    leaves = [input, hidden, *cell.parameters(), *their_cell.parameters()]
    yield Pair(
        "GRUCell", lambda: cell(_rows(input), hidden), lambda: their_cell(_rows(input), hidden), leaves
    )

    unit, projected = torch_ops.GRUUnit(size, **variant.factory), variant.leaf(len(hidden), 3 * size)
    leaves = [projected, hidden, *unit.parameters()]
    yield Pair("gru_unit", lambda: torch_ops.gru_unit(*leaves).hidden, partial(_gru_unit, *leaves), leaves)
    yield Pair("GRUUnit", lambda: unit(projected, hidden).hidden, partial(_gru_unit, *leaves), leaves)

    sequences = variant.leaf(37, 6, 3 * size)
    lengths = torch.full((37,), 6)

    def loop() -> Tensor:
        states = [sequences.new_zeros(len(sequences), size)]
        for step in sequences.unbind(1):
            states.append(_gru_unit(step, states[-1], *unit.parameters()))
        return torch.stack(states[1:], 1)

    ours = partial(paddle.dynamic_gru, sequences, lengths, *unit.parameters(), origin_mode=True)
    yield Pair("paddle.dynamic_gru", ours, loop, [sequences, *unit.parameters()])


def columns(variant: Variant, count: int = 23, buckets: int = 45, width: int = 12) -> Iterator[Pair]:
    feature = torch.randn(*variant.shape, count, **variant.factory)
    table = torch.randn(count, buckets - 1, device=feature.device).sort().values
    table, indices = (
        table.to(torch.promote_types(variant.dtype, table.dtype)),
        torch.arange(count, device=table.device),
    )
    bucketize, lengths = torch_ops.BatchBucketize(table), torch.full_like(indices, buckets - 1)

    def search() -> Tensor:
        return plain_buckets(_rows(feature), indices, table)

    yield Pair(
        "batch_bucketize",
        partial(torch_ops.batch_bucketize, feature, indices, table.flatten(), lengths),
        search,
    )
    yield Pair("BatchBucketize", partial(bucketize, feature), search)
    for name, form in [
        ("BucketEmbedding", plain_embedding),
        ("BucketEmbedding interpolated", plain_interpolation),
    ]:
        layer = torch_ops.BucketEmbedding(
            bucketize, width, interpolate=form is plain_interpolation, **variant.factory
        )
        baseline = partial(form, _rows(feature), indices, table, layer.offsets[:-1].clone(), layer.weight)
        yield Pair(name, partial(layer, feature), baseline, [layer.weight])

    bags = torch_ops.EmbeddingBags([997] * count, width, sparse=variant.sparse, **variant.factory)
    offsets, single = bags.offsets.clone(), variant.ids(*variant.shape, count, limit=997)
    sizes = torch.randint_like(single, 6)
    ids = variant.ids(int(sizes.sum()), limit=997)

    def lookup() -> Tensor:
        return F.embedding(single + offsets[:-1], bags.weight, sparse=variant.sparse)

    def pooled() -> Tensor:
        flat = sizes.flatten()
        shifted = ids + offsets[:-1].expand_as(sizes).flatten().repeat_interleave(flat, output_size=len(ids))
        return F.embedding_bag(shifted, bags.weight, flat.cumsum(0) - flat, mode="sum", sparse=variant.sparse)

    function = partial(torch_ops.embedding_bags, weight=bags.weight, offsets=offsets, sparse=variant.sparse)
    yield Pair("embedding_bags", partial(function, single), lookup, [bags.weight])
    yield Pair("embedding_bags with lengths", partial(function, ids, lengths=sizes), pooled, [bags.weight])
    yield Pair("EmbeddingBags", partial(bags, single), lookup, [bags.weight])
    yield Pair("EmbeddingBags with lengths", partial(bags, ids, sizes), pooled, [bags.weight])


def optimizers(variant: Variant) -> Iterator[Pair]:
    """On a dense gradient, against PyTorch's fused steps. `bench_optim` has the sparse ones."""
    if variant.compiled or variant.autocast or variant.shape != Variant.shape:
        return
    weights = [variant.leaf(CLASSES // 10, FEATURES), variant.leaf(CLASSES // 10)]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    for name in ("SGD", "Adagrad", "AdamW"):
        fused = {"fused": True} if name != "Adagrad" or Settings.device == "cpu" else {}
        ours, theirs = getattr(torch_ops.optim, name)(weights), getattr(torch.optim, name)(weights, **fused)
        yield Pair(f"optim.{name}", ours.step, theirs.step, agree=False)
    clips = (partial(module.clip_grad_norm_, weights, 1e9) for module in (torch_ops.optim, nn.utils))
    yield Pair("optim.clip_grad_norm_", next(clips), next(clips))


FAMILIES = (losses, inference, samplers, recurrent, columns, optimizers)
