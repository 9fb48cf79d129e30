import collections
import random

import pytest
from gensim.models import KeyedVectors

from tests.example_runs import import_example, run_example

TOPICS = [[f"{stem}{number}" for number in range(9)] for stem in ("cat", "café", "river")]


@pytest.mark.parametrize("loss", ["tree", "negative"])
def test_words_of_one_topic_are_neighbours_and_gensim_reads_them(tmp_path, loss):
    draws = random.Random(0)
    paragraphs = [" ".join(draws.choices(topic, k=8)).title() for topic in TOPICS * 200]
    text, output = tmp_path / "text.txt", tmp_path / "vectors.txt"
    text.write_bytes("\r\n\r\n".join([*paragraphs, "rare"]).encode("utf-8-sig"))
    options = ["--loss", loss, "--sample", 1, "--dimensions", 12, "--epochs", 3, "--batch-size", 256]
    printed = run_example("word2vec", text, *options, "--output", output, "--words", "Café0", "rare")

    assert "4,800 words, 27 of them distinct" in printed and "rare: not in the vocabulary" in printed
    assert sorted(printed.partition("café0:")[2].split()[:8]) == TOPICS[1][1:]
    vectors = KeyedVectors.load_word2vec_format(output)
    assert vectors.vectors.shape == (27, 12)
    assert sorted(word for word, _ in vectors.most_similar("cat0", topn=8)) == TOPICS[0][1:]


def test_default_corpus():
    printed = run_example(
        "word2vec", "--epochs", 1, "--dimensions", 16, "--sample", 1e-5, "--words", "import"
    )
    assert len(printed.partition("import:")[2].split()) == 8


def test_contexts_stay_in_their_paragraph_and_favour_near_words():
    word2vec = import_example("word2vec")
    text = word2vec.Text.of([["a", "rare", "b", "c"], []] + [["a", "b", "c"], ["d"]] * 999, min_count=2)
    pairs = collections.Counter(
        text.vocabulary[centre] + text.vocabulary[word]
        for centres, contexts, _ in text.batches(window=2, sample=1, size=300)
        for centre, context in zip(centres.tolist(), contexts.tolist())
        for word in context
        if word != word2vec.NO_WORD
    )
    assert 430 < pairs.pop("ac") < 570 and 430 < pairs.pop("ca") < 570
    assert pairs == dict.fromkeys(["ab", "ba", "bc", "cb"], 1000)


def test_subsampling_thins_frequent_words():
    text = import_example("word2vec").Text.of([["the"] * 9900 + ["whale"] * 100], min_count=1)
    ((centres, _, _),) = text.batches(window=1, sample=0.01, size=10_000)
    the, whale = centres.bincount().tolist()
    assert whale == 100 and 1000 < the < 1200  # 9,900 * (sqrt(r) + r) = 1,095, with r = 0.01 / 0.99


@pytest.mark.parametrize("content", ["", "?!", "once upon a time", "word " * 9])
def test_too_little_text(tmp_path, content):
    (text := tmp_path / "text.txt").write_text(content)
    with pytest.raises(SystemExit, match="min-count"):
        run_example("word2vec", text)


def test_a_tiny_text_may_leave_an_epoch_empty(tmp_path):
    (text := tmp_path / "text.txt").write_text("a b\n\n" * 5)
    assert "a: b" in run_example("word2vec", text, "--loss", "tree")
