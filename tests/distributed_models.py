"""Small models and batches, and the one process that several ranks must equal."""

import contextlib
import copy

import torch
import torch.distributed as dist
from torch import nn

import torch_ops
from tests.ranks import assert_same_state
from tests.test_heads import HEADS as COMMON_HEADS
from tests.test_heads import counts
from torch_ops import optim

CLASSES, FEATURES = 23, 6
HEADS = COMMON_HEADS | {
    "full": lambda d, v, sparse=False, **o: COMMON_HEADS["full"](d, v, **o),
    "unseen classes": lambda d, v, **o: torch_ops.SampledSoftmax(
        d, v, sampler=torch_ops.UnigramSampler(torch.arange(v) != v - 2), num_negatives=3, **o
    ),
    "sigmoid": lambda d, v, **o: torch_ops.SampledSigmoid(d, v, num_negatives=4, multi_target=True, **o),
    "softmax": lambda d, v, **o: torch_ops.SampledSoftmax(
        d, v, num_negatives=3, shared=False, bias=False, **o
    ),
    "several targets": lambda d, v, **o: torch_ops.NCE(
        d, v, sampler=torch_ops.UnigramSampler(counts(v)), num_negatives=4, multi_target=True, **o
    ),
}
OPTIMIZERS = [
    lambda params: optim.AdamW(params, lr=0.05, weight_decay=0.1),
    lambda params: optim.Adagrad(params, lr=0.1, rowwise=True),
    lambda params: optim.SGD(params, lr=0.3, momentum=0.9),
]


class Model(nn.Module):
    def __init__(self, kind, sparse=True, tied=False, dense_layer=True, classes=CLASSES, device=None):
        super().__init__()
        options = dict(sparse=sparse, dtype=torch.float64, device=device)
        self.embedding = nn.Embedding(classes, FEATURES, **options)
        self.layer = nn.Linear(FEATURES, FEATURES, dtype=torch.float64) if dense_layer else nn.Identity()
        self.head = HEADS[kind](FEATURES, classes, **options)
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, ids, target):
        if getattr(self.head, "multi_target", False):
            target = torch.stack([target, torch.where(target % 2 == 1, ids, -100)], 1)
        return self.head(self.layer(self.embedding(ids)).tanh(), target)


def batch(step, rank, classes=CLASSES):
    """Ranks differ in size. In turn, one has an empty batch and one only ignored targets.

    It seeds the negatives too, so that one process can repeat what each rank did.
    """
    torch.manual_seed(100 * step + rank)
    examples = 0 if (step, rank) == (1, 1) else 3 + 2 * rank
    ids, target = torch.randint(classes, (2, examples))
    target[target == classes - 2] = 0  # One head never draws that class.
    target[: examples if (step, rank) == (2, 0) else 1] = -100
    return ids, target


@torch.random.fork_rng(devices=[])
def train(model, optimizer, steps, ranks=None, accumulate=1, make_batch=batch):
    """This rank's part or, given `ranks`, the whole of it in one process. Returns the gradients' norms."""
    norms = []
    for step in steps:
        optimizer.zero_grad()
        for part in range(accumulate):
            holds_back = ranks is None and part < accumulate - 1
            for rank in [dist.get_rank()] if ranks is None else range(ranks):
                with model.no_sync() if holds_back else contextlib.nullcontext():
                    (model(*make_batch(step * accumulate + part, rank)) / (ranks or 1)).backward()
        norms.append(optim.clip_grad_norm_(model.parameters(), 1.0))
        optimizer.step()
    return norms


def assert_trains_as_one_process(model, wrap, make_optimizer=OPTIMIZERS[0], **options):
    alone = copy.deepcopy(model)
    expected = train(alone, make_optimizer(alone.parameters()), range(4), dist.get_world_size(), **options)
    wrapped = wrap(model)
    norms = train(wrapped, make_optimizer(wrapped.parameters()), range(4), **options)
    torch.testing.assert_close(norms, expected)
    assert_same_state(model, alone)
    return wrapped
