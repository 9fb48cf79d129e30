"""One of every module and optimizer of release 0.1.0, whose checkpoints `golden/checkpoints/` keeps.

They were recorded by running this file, with the folder as its argument, on that release (6a5ed21).
"""

import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

import torch_ops
from torch_ops import optim, paddle

CLASSES, WIDTH = 70, 2
OPTIMIZERS = {
    "sgd": lambda params: optim.SGD(params, lr=0.1, momentum=0.9),
    "adagrad": lambda params: optim.Adagrad(params, lr=0.1),
    "rowwise": lambda params: optim.Adagrad(params, lr=0.1, rowwise=True),
    "adamw": lambda params: optim.AdamW(params, lr=0.1),
}


class EveryModule(nn.Module):
    """Each `variant` has other trees, tables and boundaries, of the same shapes."""

    def __init__(self, variant):
        super().__init__()
        counts = [1 + (c * 7 + variant * 11) % 23 for c in range(CLASSES)]
        data = [[(row * 5 % 17) / 7 + variant, row * row / 3] for row in range(17)]
        self.uniform = torch_ops.UniformSampler(CLASSES, exclude=[variant, 65])
        self.log_uniform = torch_ops.LogUniformSampler(CLASSES, exclude=[variant])
        self.tree = torch_ops.HierarchicalSigmoid(WIDTH, CLASSES, tree=torch_ops.Tree.huffman(counts))
        self.nce = torch_ops.NCE(WIDTH, CLASSES)
        unigram = torch_ops.UnigramSampler(counts, 0.75)
        self.negative = torch_ops.NegativeSampling(WIDTH, CLASSES, sampler=unigram)
        in_batch = torch_ops.InBatchSampler(counts, torch_ops.UniformSampler(CLASSES))
        self.softmax = torch_ops.SampledSoftmax(
            WIDTH, CLASSES, sampler=in_batch, temperature=0.5, normalize=True
        )
        self.paddle = paddle.NCE(CLASSES, WIDTH, sampler="custom_dist", custom_dist=counts, seed=3)
        self.bucketize = torch_ops.BatchBucketize([[-1, variant], [0]])
        quantiles = torch_ops.BatchBucketize.from_quantiles(data, 4)
        self.buckets = torch_ops.BucketEmbedding(quantiles, 3, interpolate=True)
        self.gru = torch_ops.GRU(WIDTH, 3, bidirectional=True, reset_after=False)
        self.cell = torch_ops.GRUCell(WIDTH, 3)
        self.unit = torch_ops.GRUUnit(WIDTH)

    def forward(self, input, target):
        classes = torch.arange(CLASSES)
        heads = {name: getattr(self, name) for name in ("tree", "nce", "negative", "softmax")}
        return {name: head.nll(input, target) for name, head in heads.items()} | {
            "uniform": self.uniform.log_prob(classes),
            "log_uniform": self.log_uniform.log_prob(classes),
            "frequencies": self.softmax.sampler.frequencies.log_prob(classes),
            "paddle": self.paddle(input, target),
            "bucketize": self.bucketize(input),
            "buckets": self.buckets(input),
            "gru": self.gru(input)[0],
            "cell": self.cell(input),
            "unit": self.unit(input.repeat(1, 3), input)[0],
        }


def examples():
    return torch.linspace(-2, 3, 5 * WIDTH).view(5, WIDTH), torch.tensor([3, 69, 3, 20, 41])


def trained(kind):
    """A model with a sparse table, a half one and a dense layer, and its optimizer."""
    model = nn.ModuleDict(
        {
            "sparse": nn.Embedding(5, WIDTH, sparse=True),
            "rounded": nn.Embedding(5, WIDTH, sparse=True, dtype=torch.bfloat16),
            "dense": nn.Linear(WIDTH, 1, bias=False),
        }
    )
    return model, OPTIMIZERS[kind](model.parameters())


def take_step(model, optimizer, ids):
    ids = torch.tensor(ids)
    model["dense"](model["sparse"](ids) * model["rounded"](ids)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def record(folder):
    torch.manual_seed(0)
    model = EveryModule(variant=1)
    model(*examples())  # Advances the Paddle layer's counter.
    save_file(model.state_dict(), folder / "model.safetensors", {"format": "pt"})
    runs = {kind: trained(kind) for kind in OPTIMIZERS}
    distributed = {"modules": model.state_dict()}
    for kind, run in runs.items():
        take_step(*run, [0, 1, 1])
        take_step(*run, [1, 3])
        distributed[kind] = dict(zip(("model", "optimizer"), get_state_dict(*run)))
    dcp.save(distributed, checkpoint_id=folder / "distributed")
    torch.save({kind: [part.state_dict() for part in run] for kind, run in runs.items()}, folder / "runs.pt")

    with torch.no_grad():
        expected = {"modules": model(*examples())}
    for kind, run in runs.items():
        take_step(*run, [0, 3, 4])
        expected[kind] = run[0].state_dict()
    torch.save(expected, folder / "expected.pt")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
