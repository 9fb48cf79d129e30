"""Reads the vectors that `golden/README.md` describes."""

from pathlib import Path

import numpy as np
import torch

FOLDER = Path(__file__).parent / "golden"


def names(pattern):
    found = sorted(path.stem for path in FOLDER.glob(f"{pattern}.npz"))
    assert found, pattern
    return found


def load(name, device="cpu"):
    """Arrays as tensors, and attributes as Python values."""
    with np.load(FOLDER / f"{name}.npz") as file:
        return {
            key: torch.from_numpy(value).to(device) if value.ndim else value.item()
            for key, value in file.items()
        }
