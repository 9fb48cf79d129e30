"""The word2vec example against gensim, and the recommender against the same model in plain PyTorch."""

import gzip
import importlib
import itertools
import os
import re
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import plain_losses as plain
from .harness import Call, Settings, compare, report_at_most, wanted

GCIDE = Path(os.environ.get("GCIDE", "/usr/share/dictd/gcide.dict.dz"))
EPOCHS = (1, 2, 3)  # Both sides get each, with the same subsampling.
GENSIM_RATES = (0.025, 0.05)  # Its default, and a better one for so few epochs.


def example(name: str) -> Any:
    if (folder := str(Path(__file__).parent.parent / "examples")) not in sys.path:
        sys.path.append(folder)
    return importlib.import_module(name)


def gcide_paragraphs() -> list[list[str]]:
    """The dictionary's words, without its source tags and pronunciations."""
    text = gzip.decompress(GCIDE.read_bytes()).decode("latin-1")
    text = re.sub(r"\[(1913 Webster|Webster 1913|WordNet|PJC|Century)[^\]]*\]|\\[^\\\n]*\\", " ", text)
    return [words for part in re.split(r"\n\s*\n", text.lower()) if (words := re.findall("[a-z]+", part))]


def bench_word2vec(loss: str, paragraphs: list[list[str]]) -> None:
    """Neither side's time includes reading the text or counting its words."""
    from gensim.models import KeyedVectors, Word2Vec
    from gensim.test.utils import datapath

    def report(name: str, began: float, vectors: Any) -> tuple[float, float]:
        seconds = time.perf_counter() - began
        score = vectors.evaluate_word_pairs(datapath("wordsim353.tsv"))[1].statistic
        print(f"{f'word2vec {loss}, {name}':46} {seconds:9.1f} s   WordSim-353 {score:.3f}", flush=True)
        return seconds, score

    word2vec = example("word2vec")
    options = word2vec.parse_options(["--loss", loss])
    kind = dict(hs=1, negative=0) if loss == "tree" else dict(negative=5)
    shared = dict(vector_size=options.dimensions, window=options.window, min_count=options.min_count)
    theirs: dict[float, list[tuple[float, float]]] = {rate: [] for rate in GENSIM_RATES}
    with tempfile.TemporaryDirectory() as folder:  # From a file, gensim's threads do not wait for Python.
        (path := Path(folder, "gcide.txt")).write_text("\n".join(map(" ".join, paragraphs)))
        for rate, epochs in itertools.product(GENSIM_RATES, EPOCHS):
            workers = torch.get_num_threads()
            model = Word2Vec(sg=1, alpha=rate, workers=workers, sample=options.sample, **kind, **shared)
            model.build_vocab(corpus_file=str(path))
            began = time.perf_counter()
            model.train(corpus_file=str(path), total_words=model.corpus_total_words, epochs=epochs)
            theirs[rate].append(report(f"gensim at {rate}, {epochs} epochs", began, model.wv))

    text, ours = word2vec.Text.of(paragraphs, options.min_count), []
    for options.epochs in EPOCHS:
        vectors, began = KeyedVectors(options.dimensions), time.perf_counter()
        vectors.add_vectors(text.vocabulary, word2vec.train(text, options).numpy())
        ours.append(report(f"ours, {options.epochs} epochs", began, vectors))
    for rate, runs in theirs.items():
        their_seconds, their_score = max(runs, key=lambda run: run[1])
        needed = min((seconds for seconds, score in ours if score >= their_score), default=float("inf"))
        report_at_most(f"  time to gensim's best score at {rate}", needed / their_seconds, 0.4)


def full_softmax(linear: nn.Linear, states: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(linear(states), targets)


class PlainRecommender(nn.Module):
    """The example's model, with its starting weights. Padding is computed, which is faster than packing."""

    def __init__(self, model: Any, unroll: Any) -> None:
        super().__init__()
        classes, dimensions = model.head.weight.shape
        self.linear, self.gru = (
            nn.Linear(dimensions, classes),
            nn.GRU(dimensions, dimensions, batch_first=True),
        )
        self.linear.load_state_dict(dict(model.head.named_parameters()))
        self.gru.load_state_dict(model.gru.state_dict())
        self.gaps, self.unroll = nn.Parameter(model.gaps.weight.detach().clone()), unroll
        self.boundaries = model.gaps.bucketize.boundaries

    def forward(self, data: Any, starts: Tensor, lengths: Tensor, loss: Any = full_softmax) -> Tensor:
        positions, is_event = self.unroll(starts, lengths)
        gaps = data.gaps[positions]
        buckets = torch.bucketize(gaps, self.boundaries) + gaps.isnan()
        inputs = F.embedding(data.items[positions], self.linear.weight) + F.embedding(buckets, self.gaps)
        states = self.gru(inputs)[0][is_event]
        return loss(self.linear, states, data.items[positions[is_event] + 1])


def bench_recommender() -> None:
    recommender = example("recommender")
    options = recommender.parse_options([])
    data = recommender.Histories.split(
        recommender.complete_journey(), options.validation_share, options.test_share, options.min_count
    )
    starts, lengths = data.training_windows(options.steps)
    batches = [
        (data, starts[each], lengths[each]) for each in torch.randperm(len(starts)).split(options.batch_size)
    ]
    sizes = options.dimensions, options.negatives
    model = recommender.Recommender(data, "sampled", *sizes, history=options.history[-1])
    exact = recommender.Recommender(data, "full", *sizes, history=0)
    twin = PlainRecommender(exact, recommender.unroll)
    plain.assert_agree(exact(*batches[0]), twin(*batches[0]))

    def stepping(model: nn.Module, optimizer: torch.optim.Optimizer, *loss: Any) -> Call:
        stream = itertools.cycle(batches)
        return lambda: recommender.train_step(model, optimizer, *next(stream), *loss)

    ours = stepping(model, recommender.optim.AdamW(model.parameters(), options.lr[0]))
    optimizer = torch.optim.AdamW(twin.parameters(), options.lr[0], fused=True)
    baselines = {"eager": stepping(twin, optimizer)}
    if Settings.compile:  # The compiler does not take nn.GRU, and the time is in the loss.
        compiled_loss = torch.compile(full_softmax, dynamic=True)
        baselines["compiled"] = stepping(twin, optimizer, compiled_loss)
    compare(f"recommender step, {len(data.catalogue):,} items", ours, baselines, 10)


def main() -> None:
    if Settings.device != "cpu":
        return print("The examples run on the CPU.")
    if wanted("recommender step"):
        bench_recommender()
    losses = [loss for loss in ("tree", "negative") if wanted(f"word2vec {loss}")]
    if losses and not GCIDE.exists():
        return print(
            f"word2vec needs {GCIDE}: install Debian's dict-gcide, or set GCIDE to that file's path."
        )
    for loss in losses:
        bench_word2vec(loss, gcide_paragraphs())
