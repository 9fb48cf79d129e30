import functools
import itertools

import numpy as np
import pytest
import torch

from tests.tree_shapes import chain, random_tree
from torch_ops import Tree


@functools.cache
def depth_profiles(leaves):
    """The sorted leaf depths of every full binary tree."""
    if leaves == 1:
        return {(0,)}
    pairs = (
        itertools.product(depth_profiles(left), depth_profiles(leaves - left))
        for left in range(1, leaves // 2 + 1)
    )
    return {tuple(sorted(depth + 1 for depth in a + b)) for a, b in itertools.chain(*pairs)}


def assert_is_a_tree(tree):
    rebuilt = Tree.from_paths(*tree.paths(torch.arange(tree.num_classes)))
    assert torch.equal(rebuilt.parent_edges, tree.parent_edges)
    assert sum(2 ** (int(tree.depths.max()) - depth) for depth in tree.depths.tolist()) == 2 ** int(
        tree.depths.max()
    )


def test_huffman_is_the_shallowest_optimal_tree():
    random = np.random.default_rng(0)
    for _ in range(300):
        counts = random.integers(0, random.choice([2, 4, 9, 50]), random.integers(1, 11))
        heaviest_first, depths = np.sort(counts)[::-1], Tree.huffman(counts).depths.numpy()
        best = min((heaviest_first @ profile, max(profile)) for profile in depth_profiles(len(counts)))
        assert (counts @ depths, depths.max()) == best, counts


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor, lambda c: torch.tensor(c).bfloat16()])
def test_counts_come_in_any_container(kind):
    assert Tree.huffman(kind([4, 2, 1, 1])).depths.tolist() == [1, 2, 3, 3]


@pytest.mark.parametrize("counts", [[0] * 100, [1e308] * 9, [2.0**-i for i in range(300)], [5]])
def test_extreme_counts(counts):
    for tree in (Tree.huffman(counts), Tree.cluster(torch.randn(len(counts), 3), counts)):
        assert_is_a_tree(tree)
        assert len(set(counts)) > 1 or tree.depths.max() == (len(counts) - 1).bit_length()


@pytest.mark.parametrize("counts", [[1, -1], [1, float("nan")], [1, float("inf")], [], [[1, 2]]])
def test_bad_counts(counts):
    with pytest.raises(ValueError, match="counts must"):
        Tree.huffman(counts)


@pytest.mark.parametrize("counts", ["12", {"a": 1}, None])
def test_counts_of_the_wrong_type(counts):
    with pytest.raises(TypeError, match="counts must"):
        Tree.huffman(counts)


@pytest.mark.parametrize("classes", [2, 5, 8, 9])
def test_complete_tree_follows_its_formula(device, classes):
    nodes, bits = Tree.complete(classes).to(device).paths(torch.arange(classes, device=device))
    for label in range(classes):
        code, padding = label + classes, [-1] * (nodes.shape[1] + 1 - (label + classes).bit_length())
        steps = range(code.bit_length() - 2, -1, -1)
        assert nodes[label].tolist() == [(code >> j + 1) - 1 for j in steps] + padding
        assert bits[label].tolist() == [code >> j & 1 for j in steps] + padding


def test_from_paths_takes_either_direction_and_keeps_ids():
    tree = random_tree(30)
    nodes, bits = tree.paths(torch.arange(30))
    for path in (nodes, bits):
        for row, depth in zip(path, tree.depths):
            row[:depth] = row[:depth].flip(0)
    assert torch.equal(Tree.from_paths(nodes, bits).parent_edges, tree.parent_edges)


@pytest.mark.parametrize(
    ("nodes", "bits", "message"),
    [
        ([[0, -1], [0, 1], [0, 1]], [[0, 0], [1, 0], [1, 0]], "two places"),
        ([[0, 1], [0, 1], [0, 1]], [[0, 0], [1, 1], [0, 1]], "two"),
        ([[0, -1], [0, 0], [0, 1]], [[0, 0], [1, 0], [1, 1]], "two"),
        ([[0, -1], [0, 2], [0, 2]], [[0, 0], [1, 0], [1, 1]], r"in \[0, 2\)"),
        ([[-1, 0], [0, 1], [0, 1]], [[0, 0], [1, 0], [1, 1]], "padded at the end"),
        ([[0, -1], [0, 1], [0, 1]], [[0, 0], [1, 0], [1, 2]], "0 or 1"),
        ([[0, -1], [1, -1], [1, -1]], [[0, 0], [0, 0], [1, 0]], "one root"),
        ([[0], [-1]], [[0], [1]], "every class"),
        ([[0], [0]], [[0, 1], [1, 1]], "shape"),
    ],
)
def test_from_paths_refuses_what_is_no_tree(nodes, bits, message):
    with pytest.raises(ValueError, match=message):
        Tree.from_paths(nodes, bits)


def test_memory_does_not_depend_on_the_shape():
    def shapes(tree):
        return {name: buffer.shape for name, buffer in tree.state_dict().items()}

    assert chain(500).depths.max() == 499
    assert shapes(chain(500)) == shapes(Tree.complete(500))


def test_cluster_puts_similar_classes_together(cpu):
    corners = torch.tensor([[-20.0, -5], [-20, 5], [20, -5], [20, 5]])
    group = torch.randperm(200) % 4
    tree = Tree.cluster(corners[group] + torch.randn(200, 2) * 0.1)
    assert_is_a_tree(tree)
    third_node = tree.paths(torch.arange(200))[0][:, 2]
    assert len(set(zip(group.tolist(), third_node.tolist()))) == 4


def test_cluster_keeps_frequent_classes_shallow_and_follows_its_generator(cpu):
    vectors, counts = torch.randn(2000, 8), 1 / torch.arange(1, 2001)
    first, second = (
        Tree.cluster(vectors, counts, generator=torch.Generator().manual_seed(3)) for _ in range(2)
    )
    assert torch.equal(first.parent_edges, second.parent_edges)
    assert ((first.depths - Tree.huffman(counts).depths) * counts).sum() / counts.sum() < 1


def test_cluster_of_equal_vectors_is_balanced(cpu):
    assert Tree.cluster(np.zeros((64, 3))).depths.tolist() == [6] * 64


def test_bad_cluster_input():
    with pytest.raises(ValueError, match="class 1"):
        Tree.cluster([[0.0], [float("nan")]])
    with pytest.raises(ValueError, match="counts must have shape"):
        Tree.cluster(torch.zeros(3, 2), [1, 2])
    with pytest.raises(IndexError, match="target"):
        Tree.complete(3).paths(torch.tensor([3]))
