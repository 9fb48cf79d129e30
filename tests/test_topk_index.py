import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import torch_ops
from tests import instrumented
from tests.contract import ModuleContract, assert_identical, assert_survives_bad_arguments
from torch_ops import TopKIndex, topk_logits
from torch_ops.ops import topk_index
from torch_ops.ops.logits import Logits, all_logits

CLASSES, FEATURES = 9001, 50


class Top3(TopKIndex):
    def forward(self, query):
        return super().forward(query, 3)


class TestTopKIndex(ModuleContract):
    repr_shows = "num_classes=640"
    ships = True
    test_reset_parameters = test_activation_checkpointing = None  # Nothing in it is learnt.

    def build(self, **factory):
        return Top3(torch.randn(640, 48, **factory), torch.randn(640, **factory))

    def inputs(self, dtype):
        return (torch.randn(5, 48).to(dtype),)


def with_rows(table, value):
    table[1234::3000, 7] = value
    return table


TABLES = {
    "normal": lambda table: table,
    "heavy tails": lambda table: table * (torch.randn(CLASSES, 1) * 3).exp(),
    "uneven columns": lambda table: (table + 20) * (torch.randn(FEATURES) * 4).exp(),
    "near copies": lambda table: table[:3].repeat(3001, 1)[:CLASSES] + 1e-6 * table,
    "whole numbers": lambda table: table.round(),
    "ascending": lambda table: table[:1] * torch.linspace(0, 1, CLASSES)[:, None],
    "tiny": lambda table: table * 1e-35,
    "huge": lambda table: table * 1e30,
    "zeros": torch.zeros_like,
    "classes outside the model": lambda table: F.pad(table[:, 1:], (0, 1)).index_put_(
        (torch.arange(0, CLASSES, 3), torch.tensor(-1)), torch.tensor(-1e30)
    ),
    "infinite": lambda table: with_rows(table, -torch.inf),
    "nan": lambda table: with_rows(table, torch.nan),
}


@pytest.mark.kernels
@pytest.mark.parametrize("kind", TABLES)
def test_gives_what_topk_logits_gives(device, kind):
    """Bit for bit, since candidates are scored by the same arithmetic."""
    table = TABLES[kind](torch.randn(CLASSES, FEATURES)).to(device)
    for examples, k, bias in [(1, 1, None), (2, 10, torch.randn(CLASSES, device=device)), (23, 4, None)]:
        query = torch.randn(examples, FEATURES, device=device)
        query[:, -1] = 1
        query[3:4], query[4:5, 0], query[5:6, 0], query[6:7] = 0, 1e4, torch.nan, table[0]
        exclude = topk_logits(query, table, bias, 2)[1]
        logits, classes = TopKIndex(table, bias)(query, k, exclude=exclude)
        assert_identical(logits, topk_logits(query, table, bias, k, exclude=exclude)[0])
        found = all_logits(Logits.of(query, table, bias, exclude=exclude))
        assert_identical(torch.where(classes >= 0, found.gather(1, classes.clamp(min=0)), logits), logits)


def test_the_search_rests_on_the_codes():
    """Were every row scored in full, the other tests would say nothing about the bound."""
    table, query = torch.randn(40_000, 32), torch.randn(2, 32)
    with torch_ops.use_backend("native"):
        index = TopKIndex(table)
        worst = (table[-999:] @ query[0]).argmin() + len(table) - 999
        index.vectors.data[worst] = 100 * query[0]  # Behind its back.
        assert worst not in index(query, 1)[1]
        assert sum(tensor.nbytes for tensor in topk_index._current_codes(index.vectors)) <= 0.3 * table.nbytes


def test_follows_a_load_and_not_the_original(cpu):
    tables, query = torch.randn(2, CLASSES, 32), torch.randn(2, 4, 32)
    expected = [topk_logits(query, table, None, 5) for table in tables]
    with torch.inference_mode():
        index, other = map(TopKIndex, tables)
    tables.zero_()
    before = copy.deepcopy(index)
    assert_identical(index(query, 5), expected[0])
    index.load_state_dict(other.state_dict())
    assert_identical([before(query, 5), index(query, 5)], expected)
    torch.compiler.reset()
    compiled = torch.compile(index, fullgraph=True, backend="aot_eager")
    assert_identical(compiled(query, 5), expected[1])
    index.load_state_dict(before.state_dict())
    assert_identical(compiled(query, 5), expected[0])


def test_serves_many_threads_at_once():
    table, queries = torch.randn(CLASSES, 32), torch.randn(24, 3, 32)
    index = copy.deepcopy(TopKIndex(table))  # Its codes are still to be made.
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda query: index(query, 5), queries))
    assert_identical(results, [topk_logits(query, table, None, 5) for query in queries])


@pytest.mark.kernels
@pytest.mark.skipif(instrumented.KIND == "emulated", reason="a GPU scans the table")
def test_kernel_survives_bad_arguments_through_torch_ops():
    logits = Logits.of(torch.randn(2, 32), torch.randn(128, 32), torch.randn(128))
    codes = topk_index.encode(logits.weight)
    assert_survives_bad_arguments(lambda: topk_index._search_codes(*logits, 2, *codes))


def test_bad_arguments_are_named(cpu):
    index = TopKIndex(torch.ones(5, 3))
    for call, error, name in [
        (lambda: TopKIndex(torch.ones(5)), ValueError, "vectors"),
        (lambda: TopKIndex(torch.ones(5, 3), torch.ones(4)), ValueError, "bias"),
        (lambda: index(torch.ones(4), 1), ValueError, "query"),
        (lambda: index(torch.ones(3).double(), 1), TypeError, "query"),
        (lambda: index(torch.ones(3), -1), ValueError, "k"),
        (lambda: index(torch.ones(3), 1, exclude=torch.tensor([5])), IndexError, "exclude"),
    ]:
        with pytest.raises(error, match=name):
            call()
