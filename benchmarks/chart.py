"""The README's chart."""

from pathlib import Path

# Rows of the benchmarks, and their labels.
HEADLINES = {
    "hsigmoid_loss M sparse": "Hierarchical sigmoid, 100,000 classes",
    "hsigmoid_loss L sparse": "Hierarchical sigmoid, 1,000,000 classes",
    "nce_loss L K=20": "NCE, 20 negatives an example, 1,000,000 classes",
    "sampled_softmax_loss M K=1024 shared": "Sampled softmax, 1,024 shared negatives",
    "tree and Adagrad L": "Whole step: tree and Adagrad, 1,000,000 classes",
    "NCE and AdamW L": "Whole step: NCE and AdamW, 1,000,000 classes",
    "training (100, 1, 64)": "GRU training, 1 sequence, 64 units",
    "training (50, 32, 128)": "GRU training, 32 sequences, 128 units",
    "module 4096x64x32": "Bucketing, 4,096 rows of 64 columns",
}


def draw_headlines(ratios: dict[str, float], path: Path) -> None:
    from matplotlib.figure import Figure

    shown = {label: ratios[row] for row, label in HEADLINES.items() if row in ratios}
    figure = Figure(figsize=(8.5, 0.8 + 0.45 * len(shown)), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(shown), list(shown.values())), fmt="{:.1f}x", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel("times faster than the best plain PyTorch")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
