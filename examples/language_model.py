"""Trains a word-level GRU language model, and compares output heads by exact perplexity and speed."""

import argparse
import math
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from corpus import WORD_OR_MARK, encode, read_documents
from torch import Tensor, nn
from torch_heads import AdaptiveSoftmax, LinearSoftmax
from tqdm import tqdm

import torch_ops

WIDTH, BLOCK, BATCH = 128, 32, 32  # features; tokens to a sequence; sequences to a step
SAMPLED = {"nce": torch_ops.NCE, "sampled": torch_ops.SampledSoftmax, "negative": torch_ops.NegativeSampling}
HEADS = ["tree", "huffman", *SAMPLED, "exact", "adaptive", "full"]


def make_head(name: str, counts: Tensor, negatives: int) -> nn.Module:
    if name in SAMPLED:
        sampler = torch_ops.UnigramSampler(counts, power=0.75)
        return SAMPLED[name](
            WIDTH, len(counts), sampler=sampler, num_negatives=negatives, shared=True, sparse=True
        )
    if name in ("tree", "huffman"):
        return torch_ops.HierarchicalSigmoid(
            WIDTH, len(counts), tree=torch_ops.Tree.huffman(counts), sparse=True
        )
    if name == "adaptive":
        return AdaptiveSoftmax(WIDTH, len(counts))
    linear = LinearSoftmax(WIDTH, counts)
    return torch_ops.FullSoftmax.from_linear(linear) if name == "exact" else linear


class LanguageModel(nn.Module):
    def __init__(self, words: int, head: nn.Module) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, WIDTH, sparse=True)
        nn.init.normal_(self.embedding.weight, std=0.1)
        self.gru = torch_ops.GRU(WIDTH, WIDTH, batch_first=True)
        self.head: Any = head

    def contexts(self, blocks: Tensor) -> Tensor:
        return self.gru(self.embedding(blocks[:, :-1]))[0].flatten(0, 1)

    def forward(self, blocks: Tensor) -> Tensor:
        return self.head(self.contexts(blocks), blocks[:, 1:].flatten())

    @torch.no_grad()
    def perplexity(self, blocks: Tensor) -> float:
        self.eval()  # A head's loss is now the exact negative log-likelihood.
        total = sum(self(batch).item() * len(batch) for batch in blocks.split(BATCH))
        self.train()
        return math.exp(total / len(blocks))

    @torch.no_grad()
    def cluster_tree(self, blocks: Tensor, counts: Tensor) -> None:
        """Starts the head again, on a tree that groups words by the mean context in which they occur."""
        sums = torch.zeros(len(counts), WIDTH, device=blocks.device)
        for batch in blocks.split(8 * BATCH):
            sums.index_add_(0, batch[:, 1:].flatten(), self.contexts(batch))
        mean = sums.sum(0) / blocks[:, 1:].numel()
        tree = torch_ops.Tree.cluster((sums + mean) / counts.to(blocks.device)[:, None], counts)
        self.head.tree.load_state_dict(tree.state_dict())
        self.head.reset_parameters()

    @torch.no_grad()
    def generate(self, token: Tensor, length: int) -> list[int]:
        tokens, state = [], None
        for _ in range(length):
            context, state = self.gru(self.embedding(token.view(1, 1)), state)
            token = self.head.sample(context[0])
            tokens.append(int(token))
        return tokens


@dataclass
class Run:
    seconds: float = 0  # of training, without the evaluations
    tokens: int = 0
    curve: list[tuple[float, float]] = field(default_factory=list)  # seconds and validation perplexity


def train(
    model: LanguageModel, name: str, data: tuple[Tensor, Tensor, Tensor], options: Any, time_limit: float
) -> Run:
    training, validation, counts = data
    order = torch.Generator().manual_seed(options.seed)
    batches = [
        ids
        for _ in range(options.epochs)
        for ids in torch.randperm(len(training), generator=order).split(BATCH)
    ]
    optimizer = torch_ops.optim.AdamW(model.parameters(), weight_decay=0)
    run, checks = Run(), 8 if options.plot else 2
    is_timed = time_limit < math.inf  # Then a bar over all the batches would promise hours.
    label = f"{name}, for {time_limit:.0f} s" if is_timed else f"{name:8}"
    progress = tqdm(iter(batches) if is_timed else batches, desc=label, unit="step", mininterval=1)
    for step, ids in enumerate(progress, 1):
        start = time.perf_counter()
        if name == "tree" and step == len(batches) // 3:
            model.cluster_tree(training, counts)
            for parameter in model.head.parameters():
                optimizer.state.pop(parameter, None)
        done = max(step / len(batches), run.seconds / time_limit)
        optimizer.param_groups[0]["lr"] = options.lr * min(1, 2 * (1 - done))
        optimizer.zero_grad()
        model(training[ids]).backward()
        torch_ops.optim.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        run.seconds, run.tokens = run.seconds + time.perf_counter() - start, run.tokens + len(ids) * BLOCK

        done = max(step / len(batches), run.seconds / time_limit)
        if done >= (len(run.curve) + 1) / checks or done >= 1:
            run.curve.append((run.seconds, model.perplexity(validation)))
            progress.set_postfix(perplexity=f"{run.curve[-1][1]:.1f}")
        if done >= 1 and step < len(batches):
            progress.close()
            break
    return run


def plot(runs: dict[str, Run], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, run in runs.items():
        axes.plot(*zip(*run.curve), marker=".", label=name)
    axes.set(xlabel="training time (s)", ylabel="validation perplexity", xscale="log")
    axes.grid(alpha=0.3, which="both")
    axes.legend()
    figure.savefig(path, dpi=110)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--text", type=Path, help="a text file; without one, Python's standard library")
    parser.add_argument("--encoding", default="utf-8", help="of the file")
    parser.add_argument(
        "--head",
        nargs="+",
        choices=HEADS,
        default=["tree"],
        help="'tree' is a Huffman tree at first, and then clustered; 'exact' is FullSoftmax, and 'full' PyTorch's",
    )
    parser.add_argument("--epochs", type=int, default=2, help="passes over the text")
    parser.add_argument("--lr", type=float, default=0.005, help="AdamW's rate")
    parser.add_argument("--negatives", type=int, default=1024, help="for the sampled heads")
    parser.add_argument("--min-count", type=int, default=1, help="rarer words become one unknown word")
    parser.add_argument("--plot", type=Path, help="saves perplexity against time as this image")
    parser.add_argument(
        "--device", default="cuda" if torch.cuda.is_available() else "cpu", help="where to train"
    )
    parser.add_argument(
        "--seed", type=int, default=0, help="of the split, the order and the starting weights"
    )
    options = parser.parse_args()
    if min(options.epochs, options.negatives) < 1 or not options.lr > 0:
        parser.error("--epochs, --negatives and --lr must be positive")
    if options.plot and (
        not options.plot.parent.is_dir() or options.plot.suffix.lower() not in (".png", ".svg", ".pdf")
    ):
        parser.error("--plot must name a .png, .svg or .pdf file in a folder that exists")
    return options


def main() -> None:
    options = parse_options()
    tokens = [
        token
        for text in read_documents(options.text, options.encoding)
        for token in WORD_OR_MARK.findall(text)
    ]
    ids, vocabulary = encode(tokens, options.min_count)
    if len(ids) <= 2 * BLOCK or len(vocabulary) < 2:
        raise SystemExit(
            f"The text has {len(ids)} tokens, {len(vocabulary)} distinct. It needs over {2 * BLOCK}, 2 distinct."
        )
    torch.manual_seed(options.seed)
    blocks = ids.unfold(0, BLOCK + 1, BLOCK)
    blocks = blocks[torch.randperm(len(blocks))].to(options.device)
    held_out = min(math.ceil(len(blocks) / 20), 1000)
    training, validation = blocks[held_out:], blocks[:held_out]
    counts = training[:, 1:].flatten().bincount(minlength=len(vocabulary)).cpu() + 1
    print(
        f"{len(ids):,} tokens, {len(vocabulary):,} words, back end {torch_ops.backend(options.device)}",
        flush=True,
    )

    runs: dict[str, Run] = {}
    samples = {}
    for name in dict.fromkeys([*options.head, "full"]):
        # Unless it was asked for, PyTorch's full softmax gets the time that the slowest head took.
        limit = math.inf if name in options.head else max(run.seconds for run in runs.values())
        torch.manual_seed(options.seed)
        model = LanguageModel(len(vocabulary), make_head(name, counts, options.negatives)).to(options.device)
        runs[name] = train(model, name, (training, validation, counts), options, limit)
        samples[name] = " ".join(vocabulary[token] for token in model.generate(validation[0, 0], 60))

    print(f"\nWritten by the {options.head[0]} model:\n{samples[options.head[0]]}\n")
    print(f"{'head':9}{'perplexity':>11}{'epochs':>8}{'seconds':>9}{'tokens/s':>11}{'speed':>8}")
    for name, run in runs.items():
        rate, epochs = run.tokens / run.seconds, run.tokens / training[:, 1:].numel()
        speed = rate * runs["full"].seconds / runs["full"].tokens
        print(f"{name:9}{run.curve[-1][1]:11.1f}{epochs:8.2f}{run.seconds:9.1f}{rate:11,.0f}{speed:7.1f}x")
    if options.plot:
        plot(runs, options.plot)


if __name__ == "__main__":
    main()
