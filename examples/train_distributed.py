"""Trains llama.net on several processes or machines, with torch's own DDP or FSDP2.

    torchrun --nproc-per-node 2 examples/train_distributed.py --engine ddp
    torchrun --nproc-per-node 2 examples/train_distributed.py --engine fsdp
    python examples/train_distributed.py

The processes share out each batch, so all three print the same losses.
"""

import argparse
import gc
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import netdsl

VOCAB = 64
SIZE = {"vocab": VOCAB, "width": 32, "hidden": 64, "layers": 2, "heads": 4, "kv_heads": 2}
LENGTH = 16


def distribute(model: nn.Module, engine: str, device: torch.device) -> nn.Module:
    if engine == "ddp":
        return DistributedDataParallel(model)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    # `layer(name="layers")` in a loop made a ModuleList. Only the block that is running is gathered.
    for block in model.get_submodule("layers").children():
        fully_shard(block, mesh=mesh)
    # The root takes the rest, which keeps the embedding and the head that is tied to it in one group.
    fully_shard(model, mesh=mesh)
    return model


def make_batch(size: int, step: int) -> Tensor:
    """Rows that count up from a random token. Every process makes the same ones."""
    starts = torch.randint(VOCAB, (size, 1), generator=torch.Generator().manual_seed(step))
    return (starts + torch.arange(LENGTH + 1)) % VOCAB


def train(arguments: argparse.Namespace, device: torch.device, rank: int, processes: int) -> None:
    # FSDP keeps a slice of each process's own weights, so they must all start from the same ones.
    torch.manual_seed(0)
    network = netdsl.load(Path(__file__).with_name("llama.net"), params=SIZE)
    model = network.build(device=device, optimize=True)
    if dist.is_initialized():
        model = distribute(model, arguments.engine, device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for step in range(arguments.steps):
        ids = make_batch(arguments.batch, step)[rank::processes].to(device)
        loss = model(ids, labels=ids)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        mean = loss.detach() / processes
        if dist.is_initialized():
            dist.all_reduce(mean)
        if rank == 0:
            print(f"step {step:3}  loss {mean.item():.6f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small Llama, alone or under torchrun.")
    parser.add_argument("--engine", choices=("ddp", "fsdp"), default="ddp")
    parser.add_argument(
        "--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch", type=int, default=16, help="rows in a step, over all processes")
    arguments = parser.parse_args()
    rank, processes = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if arguments.batch < 1 or arguments.batch % processes:
        parser.error(f"--batch must be a positive multiple of the number of processes, {processes}")

    device = torch.device(arguments.device)
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        train(arguments, device, rank, processes)
        if dist.is_initialized():
            # A worker thread that still held a tensor when Python shut down would abort the process.
            dist.barrier()
            gc.collect()
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


if __name__ == "__main__":
    main()
