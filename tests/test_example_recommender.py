import random
import re

import pandas as pd
import pytest
import torch

from tests.contract import assert_identical
from tests.example_runs import import_example, run_example

SMALL = ["--dimensions", 16, "--steps", 6, "--batch-size", 16, "--negatives", 8, "--lr", 0.03]


def scores(printed):
    rows = re.findall(r"(\w+ \w+) +recall@10 (\S+) +NDCG@10 (\S+)", printed)
    return {name: (float(recall), float(ndcg)) for name, recall, ndcg in rows}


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
    results = scores(run_example("recommender", log, *SMALL, "--epochs", 4))
    assert results["most popular"][0] < 0.3
    assert min(*results["sampled softmax"], *results["full softmax"]) > 0.95


def test_a_resumed_run_equals_one_that_never_stopped(log, tmp_path):
    whole, parts = tmp_path / "whole.pt", tmp_path / "parts.pt"
    for checkpoint, epochs in [(whole, 2), (parts, 1), (parts, 2)]:
        printed = run_example("recommender", log, *SMALL, "--epochs", epochs, "--checkpoint", checkpoint)
    assert "Resuming the sampled softmax after epoch 1" in printed
    for loss in ("sampled", "full"):
        assert_identical(torch.load(parts)[loss]["model"], torch.load(whole)[loss]["model"])


def test_leaves_a_file_that_is_not_its_checkpoint_alone(log, tmp_path):
    torch.save({"catalogue": ["other"]}, other := tmp_path / "other.pt")
    for path in (other, log):
        before = path.read_bytes()
        with pytest.raises(SystemExit, match="not a checkpoint"):
            run_example("recommender", log, *SMALL, "--checkpoint", path)
        assert path.read_bytes() == before


def test_default_data():
    options = ["--min-count", 3000, "--epochs", 1, "--dimensions", 8, "--loss", "sampled"]
    assert list(scores(run_example("recommender", *options))) == ["most popular", "sampled softmax"]


def test_metrics(capsys):
    recommended = torch.tensor([[5, 6, 7]] * 4)
    import_example("recommender").report("some model", recommended, torch.tensor([5, 7, 7, 9]))
    assert scores(capsys.readouterr().out) == {"some model": (0.75, 0.5)}


def test_windows_hold_one_user_and_train_on_nothing_from_the_test_period():
    times = {"ann": [1, 2, 4, 5, 20, 21], "bob": [3, 22], "new": [23]}
    events = [(user, "bread", time) for user in times for time in times[user]] + [("ann", "unseen", 24)]
    log = pd.DataFrame(events, columns=["user", "item", "time"])
    data = import_example("interactions").Histories.split(log, test_share=0.5, min_count=1)
    assert data.catalogue == ["bread"] and data.counts.tolist() == [5]
    assert data.gaps.nan_to_num(-1).tolist() == [-1, 1, 2, 1, 15, 1, -1, 19, -1]
    assert [part.tolist() for part in data.training_windows(2)] == [[0, 2], [2, 1]]
    assert [part.tolist() for part in data.test_windows(2)] == [[2, 3, 6], [2, 2, 1]]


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
