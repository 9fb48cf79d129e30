"""The README's chart."""

from pathlib import Path

# Rows of the benchmarks, and their labels.
HEADLINES = {
    "cross-entropy 1024,128,100000 float32": "Exact softmax, float32; PyTorch, compiled or chunked",
    "cross-entropy 1024,128,100000 bfloat16": "Exact softmax, bfloat16; the same",
    "hsigmoid_loss L sparse": "Hierarchical sigmoid, 1,000,000 classes; PyTorch",
    "nce_loss L K=20": "NCE, 20 negatives an example; PyTorch",
    "sampled_softmax_loss M K=1024 shared": "Sampled softmax, 1,024 shared negatives; PyTorch",
    "step 2048x16x26": "Step on 26 embedding tables; FBGEMM",
    "index 1000000x128 top 10, 32 queries": "Exact top 10 of 1,000,000 vectors; faiss",
    "training (50, 32, 128)": "GRU training, 32 sequences, 128 units; nn.GRU",
    "module 4096x64x32": "Bucketing, 4,096 rows of 64 columns; PyTorch",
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
    axes.set_xlabel("times faster than the peer that is named")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
