"""Fine-tunes a Hugging Face language model on a text, with and without `fuse_loss`, and compares the two."""

import argparse
import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from corpus import read_documents
from torch import Tensor
from tqdm import tqdm
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from torch_ops.huggingface import fuse_loss

HELD_OUT_BATCHES = 2


class Result(NamedTuple):
    loss_before: float  # on held-out text
    loss_after: float
    tokens_per_second: float
    peak_bytes: int


def read_blocks(options: argparse.Namespace) -> Tensor:
    """(blocks, length) token ids, in a fixed random order."""
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    needed = (options.steps + HELD_OUT_BATCHES) * options.batch * options.length
    ids: list[int] = []
    for document in read_documents(options.text, options.encoding):
        if len(ids) < 10 * needed:
            ids += tokenizer(document, verbose=False)["input_ids"]
    count = len(ids) // options.length
    if count < (least := (HELD_OUT_BATCHES + 1) * options.batch):
        raise SystemExit(
            f"error: the text has {len(ids)} tokens, and needs {least * options.length}. Lower --batch or --length."
        )
    blocks = torch.tensor(ids[: count * options.length]).view(count, options.length)
    return blocks[torch.randperm(count, generator=torch.Generator().manual_seed(0))]


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def finetune(options: argparse.Namespace, blocks: Tensor, name: str) -> Result:
    model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model.to(options.device)
    if name == "fused":
        fuse_loss(model)  # The only line that differs.
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr, fused=True)
    batches = blocks[: len(blocks) // options.batch * options.batch].to(options.device).split(options.batch)
    held_out, training = batches[:HELD_OUT_BATCHES], batches[HELD_OUT_BATCHES:]

    def loss_of(ids: Tensor) -> Tensor:
        with torch.autocast(options.device.type, torch.bfloat16, enabled=options.bfloat16):
            return model(ids, labels=ids, use_cache=False).loss

    @torch.no_grad()
    def held_out_loss() -> float:
        model.eval()
        return statistics.mean(loss_of(ids).item() for ids in held_out)

    loss_before = held_out_loss()
    model.train()
    torch.manual_seed(0)
    seconds = []
    for step in (progress := tqdm(range(options.steps), name)):
        start = time.perf_counter()
        loss = loss_of(training[step % len(training)])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        progress.set_postfix(loss=loss.item())  # Also waits for a GPU.
        seconds.append(time.perf_counter() - start)
    rate = training[0].numel() / statistics.median(seconds)
    result = Result(loss_before, held_out_loss(), rate, peak_bytes(options.device))
    if name == "fused" and options.save:
        model.save_pretrained(options.save)
        AutoTokenizer.from_pretrained(options.model).save_pretrained(options.save)
    return result


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the hub, or a folder"
    )
    parser.add_argument("--text", type=Path, help="a text file; by default, Python's standard library")
    parser.add_argument("--encoding", default="utf-8")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=4, help="sequences to a step")
    parser.add_argument("--length", type=int, default=256, help="tokens to a sequence")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--bfloat16", action="store_true", help="trains under autocast")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--fused-only", action="store_true", help="leaves out the run without fuse_loss")
    parser.add_argument("--save", type=Path, help="a folder for the fine-tuned model")
    options = parser.parse_args()
    if min(options.steps, options.batch) < 1 or options.length < 2:
        parser.error("--steps and --batch must be at least 1, and --length at least 2")
    try:
        config = AutoConfig.from_pretrained(options.model)
    except (OSError, ValueError) as error:
        parser.error(f"--model {options.model} does not load: {error}")
    if options.length > (longest := getattr(config, "max_position_embeddings", options.length)):
        parser.error(f"--length must be at most {longest} for this model")
    return options


def main() -> None:
    options = parse_options()
    blocks = read_blocks(options)
    results = {}
    for name in ["fused"] if options.fused_only else ["plain", "fused"]:
        # A process for each, since a process has only one peak of memory.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results[name] = pool.submit(finetune, options, blocks, name).result()
    print(f"{'':6}{'held-out loss before':>22}{'after':>8}{'tokens/s':>10}{'peak GB':>9}")
    for name, (before, after, rate, peak) in results.items():
        print(f"{name:6}{before:22.4f}{after:8.4f}{rate:10.0f}{peak / 1e9:9.2f}")


if __name__ == "__main__":
    main()
