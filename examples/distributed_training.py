"""Trains a next-item model with one tied table on several processes, on made-up sessions.

    torchrun --standalone --nproc-per-node 2 examples/distributed_training.py
    torchrun --standalone --nproc-per-node 2 examples/distributed_training.py --shard --checkpoints run

Each process takes a GPU if there are any. A run that is started again goes on from its last checkpoint, with
any number of processes, and with or without --shard.
"""

import argparse
import datetime
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import init_device_mesh

from torch_ops import LogUniformSampler, SampledSoftmax, optim
from torch_ops.distributed import data_parallel, shard_rows


class NextItem(nn.Module):
    def __init__(self, items: int, features: int, device: torch.device, table_device: torch.device) -> None:
        super().__init__()
        sampler = LogUniformSampler(items)
        self.head = SampledSoftmax(features, items, sampler=sampler, sparse=True, device=table_device)
        self.embedding = nn.Embedding(items, features, sparse=True, device="meta")
        self.embedding.weight = self.head.weight
        self.mix = nn.Sequential(nn.LayerNorm(features), nn.Linear(features, features)).to(device)

    def encode(self, item: Tensor) -> Tensor:
        return self.mix(self.embedding(item))

    def forward(self, item: Tensor, next_item: Tensor) -> Tensor:
        return self.head(self.encode(item), next_item)


def draw_batch(popularity: LogUniformSampler, examples: int, step: int) -> tuple[Tensor, Tensor]:
    """A few items are popular, and each leads on to one of the three that follow it in the catalogue."""
    torch.manual_seed(
        step * dist.get_world_size() + dist.get_rank()
    )  # Each rank draws its own negatives, too.
    item = popularity.sample(examples)
    return item, (item + torch.randint_like(item, 1, 4)) % popularity.num_classes


@torch.no_grad()
def evaluate(model: NextItem, item: Tensor, next_item: Tensor) -> list[float]:
    """The exact nll and the recall among the ten likeliest items, over all ranks' examples."""
    hidden = model.encode(item)
    is_found = (model.head.topk(hidden, 10)[1] == next_item[:, None]).any(1)
    dist.all_reduce(
        scores := torch.stack([model.head.nll(hidden, next_item).mean(), is_found.float().mean()])
    )
    return (scores / dist.get_world_size()).tolist()


def training_state(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))


def resume(folder: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    """The step to go on from. A save writes `.metadata` last, so one that was cut short is passed over."""
    saved = [int(path.parent.name.removeprefix("step-")) for path in folder.glob("step-*[0-9]/.metadata")]
    if saved:
        dcp.load(state := training_state(model, optimizer), checkpoint_id=folder / f"step-{max(saved)}")
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return max(saved, default=0)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--shard", action="store_true", help="split the table's rows over the processes")
    parser.add_argument("--items", type=positive, default=200_000)
    parser.add_argument("--features", type=positive, default=64)
    parser.add_argument("--batch", type=positive, default=1024, help="examples per process and step")
    parser.add_argument("--steps", type=positive, default=600)
    parser.add_argument("--every", type=positive, default=200, help="steps between scores and checkpoints")
    parser.add_argument("--checkpoints", type=Path, help="a folder that all processes can reach")
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun --standalone --nproc-per-node 2")
    return options


def main() -> None:
    options, device = parse_options(), torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group(
        dist.get_default_backend_for_device(device), timeout=datetime.timedelta(minutes=5)
    )

    torch.manual_seed(0)
    # On the meta device a table takes no memory, so no process ever holds more than its own rows.
    model = NextItem(
        options.items, options.features, device, torch.device("meta") if options.shard else device
    )
    if options.shard:
        shard_rows(model, init_device_mesh(device.type, (dist.get_world_size(),)))
    parallel = data_parallel(model)
    optimizer = optim.Adagrad(model.parameters(), lr=0.1, rowwise=True)
    start = resume(options.checkpoints, model, optimizer) if options.checkpoints else 0
    if start and dist.get_rank() == 0:
        print(f"Resumed at step {start}")

    popularity = LogUniformSampler(options.items).to(device)
    held_out = draw_batch(popularity, options.batch, 0)
    for step in range(start + 1, options.steps + 1):
        optimizer.zero_grad()
        parallel(*draw_batch(popularity, options.batch, step)).backward()
        optim.clip_grad_norm_(model.parameters(), 5.0)
        optimizer.step()
        if step % options.every == 0 or step == options.steps:
            nll, recall = evaluate(model, *held_out)
            if dist.get_rank() == 0:
                print(f"step {step:6}  nll {nll:6.3f}  recall@10 {recall:.3f}", flush=True)
            if options.checkpoints:
                dcp.save(training_state(model, optimizer), checkpoint_id=options.checkpoints / f"step-{step}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
