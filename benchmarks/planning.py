"""The speed of `netdsl plan`, and how near its estimates are to torch's memory trackers."""

import argparse
import sys
import warnings

from measuring import EXAMPLES, netdsl_command, print_table, process, race, ratio

import netdsl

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
    sys.path.insert(0, str(EXAMPLES.parent))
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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", action="store_true", help="measure memory in place of speed")
    if parser.parse_args().memory:
        accuracy()
    else:
        against_check()
