"""The speed of `netdsl plan`, how near its estimates are to torch's trackers, and the memory of loading."""

import argparse
import re
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from measuring import EXAMPLES, netdsl_command, print_table, process, race, ratio, scratch_folder

import netdsl

sys.path.insert(0, str(EXAMPLES.parent))
LLAMA = EXAMPLES / "llama.net"
_SHARED = {"vocab": 128256, "kv_heads": 8, "tied": False}
MODELS = {
    "8B": _SHARED | {"width": 4096, "hidden": 14336, "layers": 32, "heads": 32},
    "70B": _SHARED | {"width": 8192, "hidden": 28672, "layers": 80, "heads": 64},
    "405B": _SHARED | {"width": 16384, "hidden": 53248, "layers": 126, "heads": 128},
}


def against_check() -> None:
    size = [word for name, value in MODELS["405B"].items() for word in ("--set", f"{name}={value}")]
    flags = "--devices 1024 --memory 80GiB --dim B=2048 --dim T=8192 --precision bfloat16"
    commands = {"check": [], "plan": flags.split()}
    times = race({c: process(netdsl_command(c, LLAMA, *size, *more)) for c, more in commands.items()}, 15, 0)
    row = [times["check"], times["plan"], ratio(times["plan"], times["check"])]
    print_table("Llama 405B on 1,024 devices, whole processes", ["check", "plan", "Ratio"], [row])


def accuracy() -> None:
    from tests.distributing.tracking import tracked_peak

    warnings.filterwarnings("ignore", "FSDP2-wrapped module")
    rows = []
    for name, devices, tensor in (("8B", 8, 1), ("8B", 8, 2), ("70B", 64, 1), ("70B", 64, 8)):
        network, dims = netdsl.load(LLAMA, params=MODELS[name]), {"B": 2 * devices, "T": 4096}
        plan = netdsl.plan(
            network, devices=devices, memory="80GiB", dims=dims, tensor=tensor, precision="bfloat16"
        )
        best = plan.layouts[0]
        measured = tracked_peak(network, best, dims["T"])
        rows.append([name, best.data, tensor, best.micro_batch, best.recompute, f"{measured / 2**30:.1f}"])
        rows[-1].append(f"{best.bytes / measured - 1:+.1%}")
    headings = ["Llama", "data", "tensor", "micro-batch", "recompute", "Peak, GiB", "Estimate"]
    print_table(
        "The peak on fake tensors with T=4096 in mixed precision, and the estimate's error", headings, rows
    )


def _resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _growth_in_loading(name: str, path: Path) -> int:
    """Of the resident memory of one of eight processes. A first, tiny model brings in torch's code."""
    from tests.distributing.tracking import fake_group

    file = EXAMPLES / f"{name}.net"
    with fake_group(8):
        netdsl.distribute(netdsl.load(file, params={"layers": 1, "vocab": 8}).build(device="meta"))
        model = netdsl.load(file).build(device="meta")
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
        before = _resident_bytes("VmRSS")
        netdsl.distribute(model, weights=path)
        return _resident_bytes("VmHWM") - before


def loading() -> None:
    from safetensors.torch import save_file

    rows, path = [], scratch_folder() / "model.safetensors"
    for name in ("llama", "gpt2"):
        network = netdsl.load(EXAMPLES / f"{name}.net")
        stored = netdsl.to_checkpoint(network.build())
        save_file({key: tensor.contiguous().clone() for key, tensor in stored.items()}, path)
        share, largest = 4 * network.parameter_count / 8, max(tensor.nbytes for tensor in stored.values())
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            growth = fresh.submit(_growth_in_loading, name, path).result()
        rows.append([name, *(f"{size / 2**20:.0f}" for size in (share, largest, growth))])
    headings = ["Network", "Its share", "Largest tensor", "Peak growth"]
    print_table("One of 8 processes loads a checkpoint in the keys of transformers, MiB", headings, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", action="store_true", help="measure memory in place of speed")
    parser.add_argument(
        "--loading", action="store_true", help="measure a process's memory in loading (Linux)"
    )
    arguments = parser.parse_args()
    if arguments.memory:
        accuracy()
    elif arguments.loading:
        loading()
    else:
        against_check()
