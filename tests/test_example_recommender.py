import itertools
import math
import random
import re

import pandas as pd
import pytest
import torch

from tests.contract import assert_identical
from tests.example_runs import import_example, run_example

SMALL = ["--dimensions", 16, "--steps", 6, "--batch-size", 16, "--negatives", 8, "--lr", 0.03]
SMALL += ["--history", 3]


def scores(printed):
    rows = re.findall(r"(?m)^(\w+(?: \w+)?) +recall@10 (\S+).* NDCG@10 (\S+).* MRR (\S+)", printed)
    return {name: tuple(map(float, values)) for name, *values in rows}


@pytest.fixture
def log(tmp_path):
    """Each of 60 users walks through 50 items in order, for 20 to 30 days. The rows are in no order."""
    rows = [
        f"u{user},item{(7 * user + day) % 50},2024-03-{day:02} 10:{user:02}:00"
        for user in range(60)
        for day in range(1 + user % 11, 31)
    ]
    random.Random(0).shuffle(rows)
    (path := tmp_path / "log.csv").write_text("\n".join(["user,item,time", *rows]))
    return path


def test_learns_what_popularity_cannot(log):
    heads = ["--loss", "sampled", "nce", "sigmoid", "full"]
    results = scores(run_example("recommender", log, *SMALL, "--epochs", 5, *heads))
    assert results.pop("most popular")[0] < 0.3
    assert len(results) == 4 and min(map(min, results.values())) > 0.95


def test_picks_its_settings_without_the_test_period(log, monkeypatch, capsys):
    recommender, periods = import_example("recommender"), []
    evaluate = recommender.evaluate
    monkeypatch.setattr(recommender, "evaluate", lambda *args: periods.append(args[2]) or evaluate(*args))
    options = [log, *SMALL, "--lr", 1e-6, 0.03, "--seed", 0, 1, "--loss", "sampled"]
    monkeypatch.setattr("sys.argv", ["recommender", *map(str, options)])
    recommender.main()
    assert re.search(r"MRR \S+ \+-\S+  lr 0.03, history 3, epoch \d, \d;", capsys.readouterr().out)
    assert (
        periods
        == [recommender.VALIDATION, recommender.TEST] + [recommender.VALIDATION] * 6 + [recommender.TEST] * 2
    )


def test_a_resumed_run_equals_one_that_never_stopped(log, tmp_path):
    whole, parts = tmp_path / "whole.pt", tmp_path / "parts.pt"
    for checkpoint, epochs in [(whole, 2), (parts, 1), (parts, 2)]:
        printed = run_example("recommender", log, *SMALL, "--epochs", epochs, "--checkpoint", checkpoint)
    assert "Resuming the sampled softmax after epoch 1" in printed
    resumed, unbroken = torch.load(parts), torch.load(whole)
    runs = [key for key in unbroken if key.startswith("Setting")]
    assert len(runs) == 2
    for run, part in itertools.product(runs, ["model", "best_model"]):
        assert_identical(resumed[run][part], unbroken[run][part])


def test_leaves_a_file_that_is_not_its_checkpoint_alone(log, tmp_path):
    torch.save({"catalogue": ["other"]}, other := tmp_path / "other.pt")
    for path in (other, log):
        before = path.read_bytes()
        with pytest.raises(SystemExit, match="not a checkpoint"):
            run_example("recommender", log, *SMALL, "--checkpoint", path)
        assert path.read_bytes() == before


def test_default_data():
    options = ["--min-count", 3000, "--epochs", 1, "--dimensions", 8, "--history", 16, "--loss", "sampled"]
    assert list(scores(run_example("recommender", *options))) == ["most popular", "sampled softmax"]


def test_metrics():
    recall, ndcg, mrr = import_example("recommender").metrics(torch.tensor([0, 2, 11, math.inf])).tolist()
    assert (recall, ndcg, mrr) == pytest.approx((0.5, 0.375, 17 / 48))


def test_a_users_latest_items_leave_the_list():
    recommender = import_example("recommender")
    events = ["aa", "aa", "ab", "ba", "bb", "bc", "aa", "ac", "ba"]  # user and item, in order of time
    log = pd.DataFrame([(*event, time) for time, event in enumerate(events)], columns=recommender.COLUMNS)
    data = recommender.Histories.split(log, validation_share=0.125, test_share=0.25, min_count=1)
    for history, mrr in [(0, (1 / 3 + 1) / 2), (1, (1 / 2 + 1) / 2), (9, (1 + 0) / 2)]:
        result = recommender.evaluate(recommender.rank_by_popularity, data, recommender.TEST, 16, history)
        assert result[2].item() == pytest.approx(mrr)


def test_windows_hold_one_user_and_train_on_nothing_from_the_test_period():
    times = {"ann": [1, 2, 4, 5, 20, 21], "bob": [3, 22], "new": [23]}
    events = [(user, "bread", time) for user in times for time in times[user]] + [("ann", "unseen", 24)]
    log = pd.DataFrame(events, columns=["user", "item", "time"])
    interactions = import_example("interactions")
    data = interactions.Histories.split(log, validation_share=0.1, test_share=0.4, min_count=1)
    assert data.catalogue == ["bread"] and data.counts.tolist() == [5]
    assert data.gaps.nan_to_num(-1).tolist() == [-1, 1, 2, 1, 15, 1, -1, 19, -1]
    assert [part.tolist() for part in data.training_windows(2)] == [[0, 2], [2, 1]]
    assert [part.tolist() for part in data.held_out_windows(interactions.VALIDATION, 2)] == [[2], [2]]
    assert [part.tolist() for part in data.held_out_windows(interactions.TEST, 2)] == [[3, 6], [2, 1]]
    assert data.items_up_to(torch.tensor([5, 7]), 3).tolist() == [[0, 0, 0], [0, 0, -1]]


def read_times(tmp_path, cells, time_format=None):
    rows = "".join(f"u;i;{cell}\n" for cell in cells)
    (path := tmp_path / "log.csv").write_text(f"Export\n\nUser;Item;TIME\n{rows};i;{cells[0]}\n")
    log = import_example("interactions").read_log(
        path, ["user", "item", "time"], time_format, import_example("tables").Layout()
    )
    return log["time"].tolist()


@pytest.mark.parametrize(
    "cells",
    [
        ["1706745600", "1707782400"],
        ["2024-02-01", "2024-02-13T01:00:00+01:00"],
        ["2024/02/01 00:00", "2024/02/13 00:00"],
        ["20240201", "20240213"],
        ["01.02.2024", "13.02.2024"],
        ["2/1/2024 0:00", "2/13/2024 0:00"],
        ["2/1/24", "2/13/24"],
        ["2/1/2024 12:00 AM", "2/13/2024 12:00 AM"],
        ["1 Feb 2024", "February 13, 2024"],
    ],
    ids=lambda cells: cells[1],
)
def test_spellings_of_time(tmp_path, cells):
    assert read_times(tmp_path, cells) == [1706745600, 1707782400]


def test_unclear_times_are_refused(tmp_path):
    cells = ["01/02/2024", "03/02/2024"]
    with pytest.raises(ValueError, match=r"line 4.*two ways.*--time-format"):
        read_times(tmp_path, cells)
    assert read_times(tmp_path, cells, "%d/%m/%Y") == [1706745600, 1706918400]
    for cells in (["2024-02-01", "soon"], ["13/02/2024", "02/14/2024"], ["1", "inf"]):
        with pytest.raises(ValueError, match=r"line [45]"):
            read_times(tmp_path, cells)
