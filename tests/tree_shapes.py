"""Trees of awkward shapes."""

import torch

from torch_ops import Tree


def fibonacci(count):
    numbers = [1, 1]
    while len(numbers) < count:
        numbers.append(numbers[-1] + numbers[-2])
    return numbers


def chain(classes):
    """Class c hangs from node c, so the depth is V - 1."""
    steps, last = torch.arange(classes - 1), torch.arange(classes)[:, None]
    return Tree.from_paths(torch.where(steps <= last, steps, -1), steps != last)


def random_tree(classes):
    """Of random shape, and with its node ids in no order."""
    nodes, bits = Tree.huffman(torch.rand(classes) ** 8).paths(torch.arange(classes))
    return Tree.from_paths(torch.where(nodes < 0, -1, torch.randperm(classes - 1)[nodes]), bits)
