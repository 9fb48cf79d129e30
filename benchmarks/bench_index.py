"""`TopKIndex` against faiss and `topk_logits`, and the other passes over a table that have no gradient."""

import importlib.util
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_ops

from . import plain_losses as plain
from .harness import Settings, compare, medians, ratios, report_at_most, wanted

TARGETS = {1: 2.5, 32: 3, 512: 4}  # by the number of queries


def normal(classes: int, features: int) -> tuple[Tensor, Tensor]:
    return torch.randn(classes, features), torch.randn(max(TARGETS), features)


def trained(classes: int, features: int) -> tuple[Tensor, Tensor]:
    """A head's index vectors and some queries, after it has learnt which of Zipf's classes occur together."""
    head = torch_ops.SampledSoftmax(
        features, classes, sampler=torch_ops.LogUniformSampler(classes), sparse=True
    )
    contexts = torch.nn.Embedding(2000, features, sparse=True)
    optimizer = torch_ops.optim.Adagrad([*head.parameters(), *contexts.parameters()], lr=0.1)
    cumulative = plain.zipf(classes).cumsum(0).cpu()
    for _ in range(200):
        target = plain.draw(cumulative, 4096)
        optimizer.zero_grad()
        head(contexts((target + torch.randint(8, target.shape)) % 2000), target).backward()
        optimizer.step()
    return head.index_vectors(), head.query_vectors(contexts.weight[: max(TARGETS)]).detach()


def near_copies(classes: int, features: int) -> tuple[Tensor, Tensor]:
    """Four clusters, within which the rows differ by less than a code's step."""
    table, queries = normal(classes, features)
    return table[:4].repeat(classes // 4, 1).add_(table, alpha=1e-4), queries


def bench_table(
    label: str, make: Callable[[], tuple[Tensor, Tensor]], k: int, has_targets: bool = False
) -> None:
    names = {count: f"index {label} top {k}, {count} queries" for count in TARGETS}
    if not any(map(wanted, names.values())):
        return
    table, queries = make()
    start = time.perf_counter()
    index = torch_ops.TopKIndex(table)
    if has_targets:
        report_at_most(f"index {label}, building", time.perf_counter() - start, 1, "s")
    peer = None
    if importlib.util.find_spec("faiss"):
        import faiss

        faiss.omp_set_num_threads(torch.get_num_threads())
        peer = faiss.IndexFlatIP(table.shape[1])
        peer.add(table.numpy())
    for count, name in names.items():
        if not wanted(name):
            continue
        ours, scan = (
            partial(index, queries[:count], k),
            partial(torch_ops.topk_logits, queries[:count], table, None, k),
        )
        assert torch.equal(ours()[0], scan()[0])
        times = medians({"index": ours, "scan": scan})
        line = f"{name:46} {times['index'] * 1e3:9.3f} ms  topk_logits {times['scan'] / times['index']:5.2f}x"
        if peer is not None:
            search = partial(peer.search, queries[:count].numpy(), k)
            torch.testing.assert_close(torch.from_numpy(search()[0]), ours()[0], rtol=1e-4, atol=1e-4)
            time.sleep(0.2)  # faiss has threads of its own, so it is timed apart: idle ones spin for a while.
            ratio = medians({"faiss": search})["faiss"] / times["index"]
            ratios[name] = ratio
            time.sleep(0.2)
            line += f"  faiss {ratio:5.2f}x"
            if has_targets:
                line += f"  target {TARGETS[count]:g}x {'met' if ratio >= TARGETS[count] else 'MISSED'}"
        print(line, flush=True)


def bench_head() -> None:
    """At shape M."""
    head = torch_ops.FullSoftmax(128, 100_000, device=Settings.device, dtype=Settings.dtype).requires_grad_(
        False
    )
    input = torch.randn(1024, 128, device=Settings.device, dtype=Settings.dtype)
    target = torch.randint(100_000, (1024,), device=Settings.device)

    def plain_rank() -> Tensor:
        logits = F.linear(input, head.weight, head.bias)
        return (logits >= logits.gather(1, target[:, None])).sum(1) - 1

    rank = partial(head.rank, input, target)
    compare("rank M", rank, {"full matrix": plain_rank}, 3)
    compare("rank M, against predict", rank, {"predict": partial(head.predict, input)}, 1)


def main() -> None:
    bench_head()
    if Settings.device != "cpu":
        return
    bench_table("1000000x128", partial(normal, 1_000_000, 128), 10, has_targets=True)
    bench_table("1000000x128", partial(normal, 1_000_000, 128), 100)
    bench_table("1000000x64", partial(normal, 1_000_000, 64), 10)
    bench_table("200000x768", partial(normal, 200_000, 768), 10)
    bench_table("trained 200000x65", partial(trained, 200_000, 64), 10)
    bench_table("near copies 400000x128", partial(near_copies, 400_000, 128), 10)
