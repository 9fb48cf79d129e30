import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from tests import shipping
from tests.contract import (
    FLOATS,
    ElementCounts,
    ModuleContract,
    OperatorContract,
    assert_accurate,
    assert_identical,
    cotangent,
)
from torch_ops import EmbeddingBags, embedding_bags, optim, use_backend

SIZES = [4, 1, 6]
OFFSETS = [0, 4, 5, 11]


def random_ids(sizes, lengths):
    """Flat ids for these bags, of which some are -1."""
    columns = (torch.arange(lengths.numel()) % len(sizes)).repeat_interleave(lengths.flatten())
    return (torch.rand(len(columns)) * (torch.tensor(sizes)[columns] + 1)).long() - 1


def five_ids_each(examples):
    """Ids (examples, 5), and lengths that share each example's ids out among its bags."""
    choices = torch.tensor([[2, 0, 3], [5, 0, 0], [1, 2, 2], [0, 1, 4]])
    lengths = choices[torch.randint(4, (examples,))]
    return random_ids(SIZES, lengths).view(examples, 5), lengths


class TestOneIdEach(OperatorContract):
    differentiable = ("weight", "id_weights")
    per_example = ("id_weights", "ids")
    autocast = ("id_weights",)
    ships = True

    def arguments(self, examples, dtype):
        ids = random_ids(SIZES, torch.ones(examples, 3, dtype=torch.int64)).view(examples, 3)
        ids[:, 0].clamp_(min=0)
        reals = dict(weight=torch.randn(11, 5).to(dtype), id_weights=torch.randn(examples, 3).to(dtype))
        return dict(ids=ids, offsets=torch.tensor(OFFSETS)) | reals

    def call(self, **arguments):
        return embedding_bags(**arguments)


class TestMeans(OperatorContract):
    differentiable = ("weight", "id_weights")
    per_example = ("id_weights", "ids", "lengths")
    autocast = ("id_weights",)
    inductor = ships = True
    test_errors_name_the_argument = None  # `call` reshapes them. See test_bad_input.

    def arguments(self, examples, dtype):
        ids, lengths = five_ids_each(examples)
        ids[:, 0].clamp_(min=0)
        reals = dict(weight=torch.randn(11, 8).to(dtype), id_weights=torch.randn(examples, 5).to(dtype))
        return dict(ids=ids, lengths=lengths.int(), offsets=torch.tensor(OFFSETS)) | reals

    def call(self, ids, weight, offsets, lengths, id_weights):
        ids, id_weights = (None if each is None else each.reshape(-1) for each in (ids, id_weights))
        return embedding_bags(ids, weight, offsets, lengths, mode="mean", id_weights=id_weights)


class TestModule(ModuleContract):
    repr_shows = "columns=3, rows=11, embedding_dim=4, mode='mean'"
    ships = True

    def build(self, **factory):
        return EmbeddingBags(SIZES, 4, mode="mean", **factory)

    def inputs(self, dtype):
        ids, lengths = five_ids_each(4)
        return ids.flatten(), lengths, torch.randn(20).to(dtype)


def one_bag_at_a_time(ids, weight, sizes, lengths, mode, id_weights):
    tables, bags = weight.split(sizes), []
    parts = zip(ids.split(lengths.flatten().tolist()), id_weights.split(lengths.flatten().tolist()))
    for bag, (own_ids, factors) in enumerate(parts):
        is_kept = own_ids >= 0
        total = factors[is_kept] @ tables[bag % len(sizes)][own_ids[is_kept]]
        bags.append(total / is_kept.sum().clamp(min=1) if mode == "mean" else total)
    return torch.stack(bags).view(*lengths.shape, -1)


@pytest.mark.kernels
@pytest.mark.parametrize("width", [1, 16, 24, 50, 64, 90, 113, 300])
def test_matches_a_loop_over_bags(device, width):
    sizes, dtype = [3, 0, 2500 if width == 64 else 40, 9], FLOATS[width % 7 % 4]
    mode, sparse = "mean" if width % 3 else "sum", width < 60
    lengths = torch.randint(4, (2, 3, 4)) * torch.tensor([1, 1, 13, 2])
    ids = random_ids(sizes, lengths)
    weight, id_weights = (torch.randn(shape).to(dtype) for shape in ((sum(sizes), width), ids.shape))
    exact = [tensor.double().requires_grad_() for tensor in (weight, id_weights)]
    expected = one_bag_at_a_time(ids, exact[0], sizes, lengths, mode, exact[1])

    leaves = [tensor.to(device).requires_grad_() for tensor in (weight, id_weights)]
    offsets = F.pad(torch.tensor(sizes).cumsum(0), (1, 0)).to(device)
    options = dict(mode=mode, id_weights=leaves[1], sparse=sparse)
    output = embedding_bags(ids.int().to(device), leaves[0], offsets, lengths.to(device), **options)
    assert_accurate(output, expected)
    with torch.no_grad():
        assert_identical(
            embedding_bags(ids.to(device), leaves[0], offsets, lengths.to(device), **options), output
        )
    grads = torch.autograd.grad(output, leaves, cotangent(output))
    assert grads[0].is_sparse == sparse
    for grad, wanted in zip(grads, torch.autograd.grad(expected, exact, cotangent(expected))):
        assert_accurate(grad, wanted)


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_equals_an_embedding_bag_per_column(device, mode):
    sizes = [3000, 7, 500]
    theirs = [nn.EmbeddingBag(size, 64, mode=mode, device=device) for size in sizes]
    ours = EmbeddingBags(sizes, 64, mode=mode, device=device)
    ours.load_state_dict({"weight": torch.cat([bag.weight for bag in theirs])})
    columns = [torch.randint(size, (900, length), device=device) for size, length in zip(sizes, (9, 1, 4))]
    lengths = torch.tensor([9, 1, 4], device=device).expand(900, 3)
    expected = torch.stack([bag(ids) for bag, ids in zip(theirs, columns)], 1)
    assert_close(ours(torch.cat(columns, 1).flatten(), lengths), expected)


def test_skipped_ids_touch_nothing(device):
    bags = EmbeddingBags(SIZES, 2, sparse=True, device=device)
    bags.weight.data[[0, 4, 5]] = torch.nan
    ids = torch.tensor([[1, -1, -1]], device=device)
    id_weights = torch.tensor([[2, torch.nan, 1]], device=device, requires_grad=True)
    output = bags(ids, id_weights=id_weights)
    assert_identical(output[0], F.pad(2 * bags.weight[1:2], (0, 0, 0, 2)))
    output.sum().backward()
    assert bags.weight.grad.coalesce().indices().tolist() == [[1]]
    assert id_weights.grad[0, 1:].tolist() == [0, 0]


def test_bags_without_any_ids(device):
    bags, nothing = EmbeddingBags([0, 0], 2, device=device), torch.zeros(0, dtype=torch.int64, device=device)
    assert_identical(bags(nothing, nothing.new_zeros(3, 2)), torch.zeros(3, 2, 2, device=device))
    assert not bags(nothing.new_full((3, 2), -1)).any()


def test_a_step_between_two_backward_passes_is_no_error(device):
    bags, ids = EmbeddingBags(SIZES, 2, sparse=True, device=device), torch.tensor([[1, 0, 2]], device=device)
    before, optimizer = bags.weight.detach().clone(), optim.SGD(bags.parameters(), lr=1)
    for loss in [bags(ids).sum(), bags(ids).sum()]:
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert_close(
        (before - bags.weight)[:, 0].detach().cpu(), torch.zeros(11).index_fill(0, torch.tensor([1, 4, 7]), 2)
    )


def test_the_kernels_hold_no_row_per_id():
    bags, lengths = EmbeddingBags([50], 256, mode="mean"), torch.full((10, 1), 500)
    id_weights = torch.rand(5000, requires_grad=True)
    with use_backend("native"), ElementCounts() as counts:
        bags(torch.randint(50, (5000,)), lengths, id_weights).sum().backward()
    assert counts.largest == bags.weight.numel()


def test_starts_as_bucket_embeddings_do():
    bags = EmbeddingBags(torch.tensor([3000, 1000]), 8)
    assert bags.offsets.tolist() == [0, 3000, 4000] and list(bags.state_dict()) == ["weight"]
    assert abs(bags.weight.std() - 0.02) < 1e-3


def test_onnx_runtime_refuses_what_the_library_refuses():
    model = shipping.Serving(EmbeddingBags(SIZES, 2, sparse=True))
    good = torch.tensor([3, -1, 0, 5]), torch.tensor([[2, 1, 1], [0, 0, 0]])
    other = torch.tensor([0, 0, 1]), torch.tensor([[1, 1, 1]] + [[0, 0, 0]] * 2)
    run = shipping.in_onnx_runtime(shipping.check_onnx(model, good, other))
    for ids, lengths in (
        ([4, 0, 1], [1, 1, 1]),
        ([-2, 0, 1], [1, 1, 1]),
        ([0, 0, 0], [1, 1, 0]),
        ([0, 0], [3, -1, 0]),
    ):
        with pytest.raises(Exception, match="out of data bounds"):
            run((torch.tensor(ids), torch.tensor([lengths])))


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("error", "message", "ids", "lengths"),
    [
        (IndexError, r"ids of column 1 must be in \[0, 1\), got 1", [[0, 1, 0]], None),
        (IndexError, r"ids of column 2 must be in \[0, 6\), got -2", [0, 0, -2], [[1, 0, 2]]),
        (ValueError, "negative, got -1 in column 1", [0, 0], [[2, -1, 1]]),
        (ValueError, "add up to the 2 ids, but pass that in column 1", [0, 0], [[1, 2, 0], [0, 0, 0]]),
        (ValueError, "add up to the 2 ids, but pass that in column 1", [0, 0], [[1, 2**63 - 1, 0]]),
        (ValueError, "add up to the 3 ids, but reach 2 at the end of column 2", [0, 0, 0], [[1, 1, 0]]),
        (ValueError, r"without lengths, ids must have shape \(\*, 3\)", [0, 0], None),
        (ValueError, r"lengths must have shape \(\*, 3\)", [0, 0], [1, 1]),
        (ValueError, "ids must have one dimension", [[0, 0, 0]], [[1, 1, 1]]),
        (TypeError, "ids", [[0.0, 0.0, 0.0]], None),
        (TypeError, "lengths", [0], [[1.0, 0.0, 0.0]]),
    ],
)
def test_bad_input(cpu, error, message, ids, lengths):
    with pytest.raises(error, match=message):
        EmbeddingBags(SIZES, 2)(torch.tensor(ids), lengths and torch.tensor(lengths))


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "a size for each column", lambda: EmbeddingBags(10, 2)),
        (ValueError, "-1 for column 1", lambda: EmbeddingBags([3, -1], 2)),
        (ValueError, "num_embeddings", lambda: EmbeddingBags([2**40], 2)),
        (TypeError, "num_embeddings", lambda: EmbeddingBags([2.5], 2)),
        (ValueError, "mode", lambda: EmbeddingBags([3], 2, mode="max")),
        (
            ValueError,
            "offsets",
            lambda: embedding_bags(torch.tensor([0]), torch.ones(3, 2), torch.tensor([0, 4])),
        ),
        (ValueError, "id_weights", lambda: EmbeddingBags([3], 2)(torch.tensor([0]), None, torch.ones(2))),
    ],
)
def test_bad_options(cpu, error, message, call):
    with pytest.raises(error, match=message):
        call()
