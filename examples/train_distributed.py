"""Trains llama.net on several processes or machines.

    torchrun --nproc-per-node 2 examples/train_distributed.py
    torchrun --nproc-per-node 4 examples/train_distributed.py --tensor 2
    python examples/train_distributed.py

The processes share out each batch, so all three print the same losses.
"""

import argparse
import gc
import os
from pathlib import Path

import torch
import torch.distributed as dist

import netdsl

SIZE = {"vocab": 64, "width": 32, "hidden": 64, "layers": 2, "heads": 4, "kv_heads": 2}
LENGTH = 16


def train(arguments: argparse.Namespace, rank: int, processes: int) -> None:
    torch.manual_seed(0)
    model = netdsl.load(Path(__file__).with_name("llama.net"), params=SIZE).build(optimize=True)
    if dist.is_initialized():
        # A model that is too large for one process is built with device="meta".
        netdsl.distribute(model, tensor=arguments.tensor, shards=1 if arguments.engine == "ddp" else None)
    else:
        model.to(arguments.device)
    device = next(model.parameters()).device
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for step in range(arguments.steps):
        # Rows that count up from a random token. Processes that split the layers take the same rows.
        starts = torch.randint(64, (arguments.batch, 1), generator=torch.Generator().manual_seed(step))
        rows = (starts + torch.arange(LENGTH + 1)) % 64
        ids = rows.unflatten(0, (processes // arguments.tensor, -1))[rank // arguments.tensor].to(device)
        loss = model(ids, labels=ids)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total = loss.detach().clone()
        if dist.is_initialized():
            dist.all_reduce(total)
        if rank == 0:
            print(f"step {step:3}  loss {total.item() / processes:.6f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a small Llama, alone or under torchrun.")
    parser.add_argument("--tensor", type=int, default=1, help="processes that split each layer")
    parser.add_argument("--engine", choices=("ddp", "fsdp"), default="fsdp", help="ddp shards no weights")
    parser.add_argument(
        "--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch", type=int, default=16, help="rows in a step, over all processes")
    arguments = parser.parse_args()
    rank, processes = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if (
        arguments.tensor < 1
        or processes % arguments.tensor
        or arguments.batch % (processes // arguments.tensor)
    ):
        parser.error(
            f"--tensor must divide the {processes} processes, and what that leaves must divide --batch"
        )
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if arguments.device == "cuda" else "gloo")
    train(arguments, rank, processes)
    if dist.is_initialized():
        # A worker thread that still held a tensor when Python shut down would abort the process.
        dist.barrier()
        gc.collect()
        dist.destroy_process_group()
