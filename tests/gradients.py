"""Dense, sparse and memory-sharing gradients, for the tests of the optimizers and of clipping."""

import pytest
import torch
from torch import nn


def sparse(ids, values, param):
    ids = torch.as_tensor(ids, dtype=torch.int64)[None].to(param.device)
    return torch.sparse_coo_tensor(
        ids, torch.as_tensor(values).to(param), param.shape, check_invariants=False
    )


def random_gradient(param, kind):
    if kind == "dense":
        return torch.randn(param.shape).to(param)
    ids = torch.randint(len(param), (0 if kind == "empty" else len(param),))
    ids = ids.unique() if kind == "sorted" else ids
    return sparse(ids, torch.randn(len(ids), *param.shape[1:]), param)


def added_embeddings(device):
    tables = [nn.Parameter(torch.zeros(1, 2, device=device)) for _ in range(2)]
    ids = torch.tensor([0], device=device)
    return tables, lambda: sum(nn.functional.embedding(ids, table, sparse=True) for table in tables)


def added_views(device):
    params = [nn.Parameter(torch.zeros(2, device=device)) for _ in range(2)]
    return params, lambda: params[0][None] + params[1][None]


sharing_memory = pytest.mark.parametrize("make", [added_embeddings, added_views])
