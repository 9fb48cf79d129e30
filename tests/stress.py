"""Checks that are too large for every test run: `python -m tests.stress [WORD]`. They need about 18 GB."""

import math
import resource
import sys

import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torch_ops
from tests.test_robustness import Everything, batch

ROWS, FEATURES, TAIL = 2**23 + 5, 256, 9


def huge_table():
    """Zero but for its last rows, which lie on both sides of element 2**31."""
    weight = torch.zeros(ROWS, FEATURES, dtype=torch.bfloat16)
    weight[-TAIL:] = torch.randn(TAIL, FEATURES) / 4
    return weight


def tail_of(grad):
    return grad.index_select(0, torch.arange(ROWS - TAIL, ROWS)).to_dense()


def sampled_losses_past_2_to_the_31_elements():
    weight = huge_table()
    input, target = torch.randn(3, FEATURES).bfloat16(), torch.arange(TAIL - 3, TAIL)
    tail = weight[-TAIL:].clone().requires_grad_()
    for function, negatives, sparse in [
        (torch_ops.sampled_sigmoid_loss, torch.arange(6), False),
        (torch_ops.nce_loss, torch.arange(6).expand(3, 6), False),
        (torch_ops.nce_loss, torch.arange(6).expand(3, 6), True),
    ]:
        for table, first in [(tail, 0), (weight.requires_grad_(), ROWS - TAIL)]:
            table.grad = None
            function(
                input, target + first, table, None, torch_ops.Candidates(negatives + first), sparse=sparse
            ).backward()
        assert_close(tail_of(weight.grad), tail.grad.to_dense())

    torch_ops.optim.SGD([weight], lr=1).step()
    assert_close(weight[-TAIL:], (tail - tail.grad).detach())

    leaf = torch.tensor([ROWS])  # The last class of the complete tree passes through the last row.
    codes = (leaf + ROWS + 1) >> torch.arange(24)
    nodes, bits = (codes >> 1) - 1, codes & 1
    expected = F.softplus(weight[nodes].float() @ input[0].float() * (1 - 2 * bits)).sum()
    assert nodes.max() == ROWS - 1
    assert_close(torch_ops.hsigmoid_loss(input[:1], leaf, weight), expected)


def exact_softmax_past_2_to_the_31_elements(trains_table=False):
    """The table has that many elements, and the logits of 260 examples would have too."""
    weight, target = huge_table().requires_grad_(trains_table), torch.randint(TAIL, (260,))
    input = (torch.randn(260, FEATURES) * 4).bfloat16().requires_grad_()
    small_input, tail = (tensor.detach().double().requires_grad_() for tensor in (input, weight[-TAIL:]))
    # One more class stands for all the rows of zeros.
    log_probs = F.pad(small_input @ tail.T, (0, 1), value=math.log(ROWS - TAIL)).log_softmax(1)
    expected = F.nll_loss(log_probs, target)
    expected.backward()

    loss = torch_ops.linear_cross_entropy(input, weight, target + ROWS - TAIL)
    loss.backward()
    assert_close(loss.double(), expected, rtol=1e-3, atol=0)
    pairs = [(input.grad, small_input.grad)]
    if trains_table:
        pairs.append((tail_of(weight.grad), tail.grad))
    for actual, wanted in pairs:
        assert_close(actual.double(), wanted, rtol=0, atol=0.02 * float(wanted.abs().max()))
    weight.grad = None
    picked, _ = torch_ops.linear_log_probs(input, weight.detach(), target + ROWS - TAIL)
    assert_close(picked.double(), log_probs.gather(1, target[:, None])[:, 0], rtol=1e-3, atol=1e-3)


def exact_gradient_past_2_to_the_31_elements():
    """The largest check, since the table's gradient is summed in float32."""
    exact_softmax_past_2_to_the_31_elements(trains_table=True)


def searches_past_2_to_the_31_elements():
    weight, classes = huge_table(), torch.arange(ROWS - TAIL, ROWS)
    input = weight[-TAIL:] * 8  # Each finds its own row, by a margin that leaves the others no mass.
    head = torch_ops.FullSoftmax(FEATURES, ROWS, bias=False, device="meta")
    head.weight = torch.nn.Parameter(weight, requires_grad=False)
    assert_close(torch_ops.topk_logits(input, weight, None, 1)[1][:, 0], classes)
    assert_close(torch_ops.TopKIndex(weight)(input, 1)[1][:, 0], classes)
    assert_close(head.sample(input).flatten(), classes)
    assert head.rank(input, classes).tolist() == [0] * TAIL
    assert head.rank(-input, classes).tolist() == [ROWS - 1] * TAIL


def bags_past_2_to_the_31_elements():
    weight, offsets = huge_table().requires_grad_(), torch.tensor([0, ROWS - TAIL, ROWS])
    ids, lengths = torch.tensor([ROWS - TAIL - 1, 8, 0, 8]), torch.tensor([[1, 3]])
    for sparse in (False, True):
        weight.grad = None
        bags = torch_ops.embedding_bags(ids, weight, offsets, lengths, sparse=sparse)
        assert_close(bags[0, 1], (weight[-TAIL].float() + 2 * weight[-1].float()).bfloat16())
        bags.sum().backward()
        assert tail_of(weight.grad)[:, -1].tolist() == [1, 0, 0, 0, 0, 0, 0, 0, 2]


def outputs_past_2_to_the_31_elements():
    feature = torch.zeros(1, 1).expand(2**21 + 1, 1)
    bucketize = torch_ops.BatchBucketize([[-1.0]] * 1023 + [[-2.0, -1.0]], indices=[0] * 1024)
    assert bucketize(feature)[-1, -2:].tolist() == [1, 2]
    ids = torch.zeros(ROWS, 1, dtype=torch.int64)
    ids[-1] = 1
    bags = torch_ops.embedding_bags(
        ids, torch.eye(2, FEATURES, dtype=torch.bfloat16).flip(1), torch.tensor([0, 2])
    )
    assert bags[-2:, 0, -2:].tolist() == [[0, 1], [1, 0]]


def ten_thousand_steps_without_growth():
    model = Everything()
    optimizer, peaks = torch_ops.optim.AdamW(model.parameters()), []
    for step in range(10_000):
        optimizer.zero_grad()
        features, target = batch(step, examples=1 + step % 8)
        model(features, target).backward()
        torch_ops.optim.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        for head in (model.tree, model.table, model.full):
            head(states := torch.randn(2, 16), target[0, :2]), head.topk(states, 3), head.sample(states)
        if step in (999, 9999):
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    assert peaks[1] - peaks[0] < 2048, f"grew by {peaks[1] - peaks[0]} KB"


CHECKS = (
    ten_thousand_steps_without_growth,
    sampled_losses_past_2_to_the_31_elements,
    exact_softmax_past_2_to_the_31_elements,
    exact_gradient_past_2_to_the_31_elements,
    searches_past_2_to_the_31_elements,
    bags_past_2_to_the_31_elements,
    outputs_past_2_to_the_31_elements,
)

if __name__ == "__main__":
    with torch_ops.use_backend("native"):
        for check in CHECKS:
            if all(word in check.__name__ for word in sys.argv[1:]):
                torch.manual_seed(0)
                check()
                print(f"{check.__name__}: passed", flush=True)
