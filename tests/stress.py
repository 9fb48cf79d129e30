"""Checks that are too large for every test run: `python -m tests.stress`. They need about 16 GB."""

import resource

import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torch_ops
from tests.test_robustness import Everything, batch


def tables_past_2_to_the_31_elements():
    rows, features = 2**23 + 5, 256
    weight = torch.zeros(rows, features, dtype=torch.bfloat16)
    weight[-9:] = torch.randn(9, features) / 4
    input, target = torch.randn(3, features).bfloat16(), torch.arange(rows - 3, rows)
    tail = weight[-9:].clone().requires_grad_()
    negatives = torch.arange(4)

    def loss(weight, first, sparse):
        candidates = torch_ops.Candidates(negatives.expand(3, 4) + first)
        return torch_ops.nce_loss(input, target - rows + 9 + first, weight, None, candidates, sparse=sparse)

    loss(tail, 0, False).backward()
    for sparse in (False, True):
        weight.requires_grad_().grad = None
        loss(weight, rows - 9, sparse).backward()
        assert_close(weight.grad.index_select(0, torch.arange(rows - 9, rows)).to_dense(), tail.grad)
    assert_close(
        torch_ops.topk_logits(input, weight, None, 1)[0],
        F.linear(input.float(), tail.detach().float()).topk(1)[0].relu(),
    )

    torch_ops.optim.SGD([weight], lr=1).step()
    assert_close(weight[-9:], (tail - tail.grad).detach())

    leaf = torch.tensor([rows])  # The last class of the complete tree passes through the last row.
    edges = torch_ops.trees.walks.complete_edges(leaf, rows + 1)[0]
    expected = F.softplus(weight[edges >> 1].float() @ input[0].float() * (1 - 2 * (edges & 1))).sum()
    assert (edges >> 1).max() == rows - 1
    assert_close(torch_ops.hsigmoid_loss(input[:1], leaf, weight), expected)


def outputs_past_2_to_the_31_elements():
    feature = torch.zeros(1, 1).expand(2**21 + 1, 1)
    bucketize = torch_ops.BatchBucketize([[-1.0]] * 1023 + [[-2.0, -1.0]], indices=[0] * 1024)
    assert bucketize(feature)[-1, -2:].tolist() == [1, 2]


def ten_thousand_steps_without_growth():
    model = Everything()
    optimizer, peaks = torch_ops.optim.AdamW(model.parameters()), []
    for step in range(10_000):
        optimizer.zero_grad()
        features, target = batch(step, examples=1 + step % 8)
        model(features, target).backward()
        torch_ops.optim.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        for head in (model.tree, model.table):
            head(states := torch.randn(2, 16), target[0, :2]), head.topk(states, 3), head.sample(states)
        if step in (999, 9999):
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    assert peaks[1] - peaks[0] < 2048, f"grew by {peaks[1] - peaks[0]} KB"


if __name__ == "__main__":
    with torch_ops.use_backend("native"):
        for check in (
            ten_thousand_steps_without_growth,
            tables_past_2_to_the_31_elements,
            outputs_past_2_to_the_31_elements,
        ):
            check()
            print(f"{check.__name__}: passed", flush=True)
