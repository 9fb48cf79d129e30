"""Learns word vectors by skip-gram, with a Huffman tree or with negative sampling."""

import argparse
import dataclasses
import math
import re
import time
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from corpus import UNKNOWN, WORD, encode, read_documents
from torch import Tensor, nn
from tqdm import tqdm

import torch_ops

NO_WORD = -100  # the heads' ignore_index


@dataclasses.dataclass
class Text:
    vocabulary: list[str]
    words: Tensor  # (tokens,)
    paragraphs: Tensor  # (tokens,): the number of each word's paragraph

    @classmethod
    def of(cls, paragraphs: list[list[str]], min_count: int) -> "Text":
        words, vocabulary = encode([word for paragraph in paragraphs for word in paragraph], min_count)
        numbers = torch.repeat_interleave(torch.tensor(list(map(len, paragraphs)), dtype=torch.int64))
        if UNKNOWN in vocabulary:
            unknown = vocabulary.index(UNKNOWN)
            known = words != unknown
            words, numbers = (words - (words > unknown).long())[known], numbers[known]
            del vocabulary[unknown]
        return cls(vocabulary, words, numbers)

    def batches(self, window: int, sample: float, size: int) -> Iterator[tuple[Tensor, Tensor, float]]:
        """One epoch in random order: centres (N,), contexts (N, 2 * window + 1), and the share done."""
        ratios = sample * len(self.words) / self.words.bincount()
        kept = (torch.rand(len(self.words)) < (ratios.sqrt() + ratios)[self.words]).nonzero()[:, 0]
        # With a gap after each paragraph, a word's context is simply a slice of one long row.
        places = torch.arange(len(kept)) + window * self.paragraphs[kept]
        row = torch.full((len(kept) + window * (int(self.paragraphs[-1]) + 2),), NO_WORD)
        row[places + window] = self.words[kept]
        slices = row.unfold(0, 2 * window + 1, 1)
        # Each centre draws how far it looks, so that nearer words count more.
        distances = torch.arange(-window, window + 1).abs()
        is_unseen = (distances == 0) | (distances > torch.arange(1, window + 1)[:, None])
        for start, batch in zip(range(0, len(kept), size), places[torch.randperm(len(kept))].split(size)):
            words = slices.index_select(0, batch)
            unseen = is_unseen.index_select(0, torch.randint(window, batch.shape))
            yield words[:, window], words.masked_fill(unseen, NO_WORD), start / len(kept)


class SkipGram(nn.Module):
    def __init__(self, counts: Tensor, dimensions: int, negatives: int) -> None:
        """No `negatives` means the tree."""
        super().__init__()
        self.vectors = nn.Embedding(len(counts), dimensions, sparse=True)
        nn.init.uniform_(self.vectors.weight, -1 / dimensions, 1 / dimensions)
        self.head: torch_ops.NegativeSampling | torch_ops.HierarchicalSigmoid
        # The loss is a sum, so that a pair moves its vectors as far in a large batch as in a small one.
        options: dict[str, Any] = dict(bias=False, sparse=True, reduction="sum")
        if negatives:
            sampler = torch_ops.UnigramSampler(counts, power=0.75)
            self.head = torch_ops.NegativeSampling(
                dimensions,
                len(counts),
                sampler=sampler,
                num_negatives=negatives,
                multi_target=True,
                **options,
            )
        else:
            tree = torch_ops.Tree.huffman(counts)
            self.head = torch_ops.HierarchicalSigmoid(dimensions, len(counts), tree=tree, **options)
        nn.init.zeros_(self.head.weight)

    def forward(self, centres: Tensor, contexts: Tensor) -> Tensor:
        if isinstance(self.head, torch_ops.NegativeSampling):
            return self.head(self.vectors(centres), contexts)
        # A centre's whole context predicts it, and neighbours with one target share their path.
        rows, columns = (contexts != NO_WORD).nonzero().unbind(1)
        return self.head(self.vectors(contexts[rows, columns]), centres[rows])


def train(text: Text, options: argparse.Namespace) -> Tensor:
    torch.manual_seed(options.seed)
    negatives = options.negatives if options.loss == "negative" else 0
    model = SkipGram(text.words.bincount(), options.dimensions, negatives)
    # A row starts as under SGD at half this rate. The accumulator then brakes those that get many updates.
    optimizer = torch_ops.optim.Adagrad(model.parameters(), initial_accumulator_value=4, rowwise=True)
    epochs = options.epochs or min(max(round(1e7 / len(text.words)), 1), 10)
    with tqdm(
        total=epochs, bar_format="{l_bar}{bar}| {n:.2f}/{total} epochs [{elapsed}<{remaining}]", disable=None
    ) as bar:
        for epoch in range(epochs):
            for centres, contexts, done in text.batches(options.window, options.sample, options.batch_size):
                optimizer.param_groups[0]["lr"] = options.lr * (1 - (epoch + done) / epochs)
                optimizer.zero_grad()
                model(centres, contexts).backward()
                optimizer.step()
                bar.update(epoch + done - bar.n)
        bar.update(epochs - bar.n)
    return model.vectors.weight.detach()


def print_neighbours(words: list[str], vocabulary: list[str], vectors: Tensor) -> None:
    units = F.normalize(vectors)
    for word in words:
        if word not in vocabulary:
            print(f"{word}: not in the vocabulary")
            continue
        own = torch.tensor([vocabulary.index(word)])
        _, nearest = torch_ops.topk_logits(units[own], units, None, min(8, len(units) - 1), exclude=own)
        print(f"{word}: {' '.join(vocabulary[each] for each in nearest[0].tolist())}")


def save(path: Path, vocabulary: list[str], vectors: Tensor) -> None:
    """In word2vec's text format."""
    line = "%s" + " %.6g" * vectors.shape[1] + "\n"
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.write(f"{len(vocabulary)} {vectors.shape[1]}\n")
        file.writelines(line % (word, *vector.tolist()) for word, vector in zip(vocabulary, vectors))


def folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).lower()


def parse_options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "text", nargs="?", type=Path, help="a text file; by default, Python's own source code"
    )
    parser.add_argument("--encoding", default="utf-8", help="of the file")
    parser.add_argument("--output", type=Path, help="where to write the vectors, in word2vec's text format")
    parser.add_argument("--words", nargs="+", type=folded, help="whose nearest neighbours to print")
    parser.add_argument("--loss", choices=["tree", "negative"], default="negative")
    parser.add_argument(
        "--negatives", type=int, default=15, help="for each centre word, whatever its context"
    )
    parser.add_argument("--dimensions", type=int, default=100)
    parser.add_argument("--window", type=int, default=5)
    parser.add_argument("--min-count", type=int, default=5, help="rarer words are left out")
    parser.add_argument(
        "--sample", type=float, default=5e-5, help="more frequent words are thinned; 1 keeps all"
    )
    parser.add_argument("--epochs", type=int, help="by default 1 to 10, to read about 10 million words")
    parser.add_argument("--batch-size", type=int, default=2048, help="centre words")
    parser.add_argument("--lr", type=float, help="by default 0.4 for the tree, and 0.2 for negatives")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    if options.lr is None:
        options.lr = 0.4 if options.loss == "tree" else 0.2
    for name in ("negatives", "dimensions", "window", "min_count", "sample", "epochs", "batch_size", "lr"):
        if (value := getattr(options, name)) is not None and not 0 < value < math.inf:
            parser.error(f"--{name.replace('_', '-')} must be positive")
    if (output := options.output) and (output.is_dir() or not output.parent.is_dir()):
        parser.error(f"--output must name a file in a folder that exists, got {output}")
    if output and options.text and output.resolve() == options.text.resolve():
        parser.error("--output would overwrite the text")
    return options


def main() -> None:
    options = parse_options()
    paragraphs = [
        part
        for each in read_documents(options.text, options.encoding)
        for part in re.split(r"\n\s*\n", folded(each))
    ]
    text = Text.of(list(map(WORD.findall, paragraphs)), options.min_count)
    if len(text.vocabulary) < 2:
        raise SystemExit(
            f"The text needs two words that occur at least {options.min_count} times (--min-count)."
        )
    print(f"{len(text.words):,} words, {len(text.vocabulary):,} of them distinct", flush=True)
    began = time.perf_counter()
    vectors = train(text, options)
    print(f"Trained in {time.perf_counter() - began:.1f} s")
    if options.output:
        save(options.output, text.vocabulary, vectors)
    common = text.vocabulary[:1000]
    print_neighbours(options.words or common[:: math.ceil(len(common) / 10)], text.vocabulary, vectors)


if __name__ == "__main__":
    main()
