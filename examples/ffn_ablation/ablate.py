"""Trains a byte-level decoder with each feed-forward block at one size, and compares held-out loss."""

import argparse
import json
import math
import platform
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import corpus
import torch
import torch.nn.functional as F
from rich.console import Console
from rich.progress import Progress

import netdsl

try:
    import report
except ModuleNotFoundError as error:
    sys.exit(f"error: the plot needs {error.name}: pip install matplotlib")

DECODER = Path(__file__).with_name("decoder.net")
SIZE_TOLERANCE = 0.01
HELD_OUT_WINDOWS = 512


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def widths(text: str) -> list[int]:
    return sorted(set(map(positive, text.split(","))))


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("texts", nargs="*", metavar="[KIND=]PATH", help="files or folders (default: the standard library)")
    add("--hidden", type=widths, metavar="N,N", help="hidden widths of the plain block (default: 4 * width)")
    add("--out", type=Path, default=Path("ablation_results"), help="folder for results.md, .png and .json")
    for flag, kind, default, help in (
        ("--width", positive, 96, "model width"),
        ("--layers", positive, 2, "number of layers"),
        ("--dropout", float, 0.0, "dropout rate after the feed-forward block"),
        ("--seeds", positive, 3, "runs of each variant"),
        ("--steps", positive, 600, "training steps in a run"),
        ("--batch", positive, 16, "windows in a step"),
        ("--context", positive, 128, "bytes in a window"),
        ("--rate", float, 4e-3, "peak learning rate"),
    ):
        add(flag, type=kind, default=default, help=f"{help} (default: {default})")
    return parser


def matched_networks(options: argparse.Namespace) -> dict[tuple[str, int], netdsl.Network]:
    networks = {}
    params = {"width": options.width, "layers": options.layers, "ffn_dropout": options.dropout}
    for hidden in options.hidden or [4 * options.width]:
        for ffn in report.NAMES:
            network = netdsl.load(DECODER, params=params | {"ffn": ffn, "hidden": hidden})
            networks[ffn, hidden] = network
            baseline = networks[report.BASELINE, hidden].parameter_count
            if abs(network.parameter_count - baseline) > SIZE_TOLERANCE * baseline:
                raise ValueError(f"at hidden width {hidden}, {ffn} is not within 1% of the baseline's size")
    return networks


def windows(data: torch.Tensor, starts: torch.Tensor, context: int) -> torch.Tensor:
    return data[starts[:, None] + torch.arange(context + 1)].long()


def loss_of(model: torch.nn.Module, batch: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())


def train(
    model: torch.nn.Module,
    texts: list[corpus.Text],
    seed: int,
    options: argparse.Namespace,
    on_step: Callable[[], None],
) -> float:
    """Returns the median seconds of a step. A seed gives every variant the same batches."""
    generator = torch.Generator().manual_seed(seed)
    optimizer = torch.optim.AdamW(model.parameters(), options.rate, betas=(0.9, 0.95), fused=True)
    warm_up, seconds = max(options.steps // 20, 1), []
    for step in range(options.steps):
        optimizer.param_groups[0]["lr"] = options.rate * min((step + 1) / warm_up, 1 - step / options.steps)
        # The kinds take turns, so that each has an equal share however long it is.
        turns = range(step * options.batch, (step + 1) * options.batch)
        sources = [texts[turn % len(texts)].training for turn in turns]
        starts = [torch.randint(len(data) - options.context, (1,), generator=generator) for data in sources]
        batch = torch.cat([windows(*pair, options.context) for pair in zip(sources, starts, strict=True)])
        began = time.perf_counter()
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        seconds.append(time.perf_counter() - began)
        on_step()
    return median(seconds)


@torch.no_grad()
def bits_per_byte(model: torch.nn.Module, data: torch.Tensor, context: int) -> float:
    """Over windows that do not overlap, spaced evenly through the data."""
    starts = torch.arange(0, len(data) - context, context)
    held_out = windows(data, starts[:: math.ceil(len(starts) / HELD_OUT_WINDOWS)], context)
    nats = sum(loss_of(model.eval(), batch).item() * len(batch) for batch in held_out.split(32))
    return nats / len(held_out) / math.log(2)


def run_all(
    networks: dict[tuple[str, int], netdsl.Network],
    texts: dict[str, corpus.Text],
    options: argparse.Namespace,
) -> list[report.Result]:
    results = [
        report.Result(ffn, hidden, network.parameter_count, {kind: [] for kind in texts}, [])
        for (ffn, hidden), network in networks.items()
    ]
    with Progress(console=Console(stderr=True), refresh_per_second=2) as progress:
        task = progress.add_task("", total=options.seeds * len(results) * options.steps)
        # The variants take turns, so that a slow spell of the machine does not fall on one of them.
        for seed in range(options.seeds):
            for result, network in zip(results, networks.values(), strict=True):
                name = f"{report.NAMES[result.ffn]}, hidden {result.hidden}, seed {seed}"
                progress.update(task, description=name)
                torch.manual_seed(seed)
                model = network.build()
                seconds = train(model, list(texts.values()), seed, options, lambda: progress.advance(task))
                result.step_seconds.append(seconds)
                for kind, text in texts.items():
                    result.bits[kind].append(bits_per_byte(model, text.held_out, options.context))
                scores = ", ".join(f"{bits[-1]:.3f}" for bits in result.bits.values())
                progress.console.print(f"{name}: {scores} bits per byte")
    return results


def caption(options: argparse.Namespace, minutes: float) -> str:
    return (
        f"Width {options.width}, layers {options.layers}, dropout {options.dropout:g}, seeds {options.seeds}"
        f"; {options.steps} steps of {options.batch} x {options.context} bytes at a peak rate of "
        f"{options.rate:g}. The spread is the highest seed less the lowest. The run took {minutes:.1f} "
        f"minutes on {torch.get_num_threads()} threads ({platform.machine()}, Python "
        f"{platform.python_version()}, torch {torch.__version__})."
    )


def main() -> None:
    parser = make_parser()
    options = parser.parse_args()
    if options.context >= corpus.PIECE_BYTES or not 0 < options.rate < math.inf:
        parser.error(f"--context must be below {corpus.PIECE_BYTES}, and --rate above 0")
    try:
        data = corpus.user_texts(options.texts) if options.texts else corpus.standard_library()
        texts = {kind: corpus.split(kind, text) for kind, text in data.items()}
        networks = matched_networks(options)
        options.out.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError, netdsl.CheckError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    began = time.perf_counter()
    results = run_all(networks, texts, options)
    page = f"{report.markdown(results)}\n\n{caption(options, (time.perf_counter() - began) / 60)}\n"
    print(page)
    (options.out / "results.json").write_text(json.dumps([result._asdict() for result in results]) + "\n")
    (options.out / "results.md").write_text(f"{page}\n![Held-out bits per byte](results.png)\n", "utf-8")
    report.plot(results, options.out / "results.png")
    print(f"Wrote results.md, results.png and results.json in {options.out}")


if __name__ == "__main__":
    main()
