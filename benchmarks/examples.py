"""Every example through every path, beside its peers and the floor. Each runs in a process of its own.

Name examples to time only those. --quick times only inference, without the compilers, which start slowly.
"""

import argparse
import json
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import torch
import torch._inductor.config
from cases import CASES, Dims, peers
from measuring import EXAMPLES, Timing, print_table, race, ratio, scratch_folder
from modules import forward, training_step
from torch import Tensor, nn

import netdsl
from netdsl.runtime.exporting import ExportError
from netdsl.runtime.inputs import example_inputs

RESULTS = Path(__file__).resolve().parent.parent / "build/examples"
# A product of this size gives the rate of multiply-adds.
SIDE = 1024
PEERS = ("By hand", "HNDL", "transformers")
COLUMNS = {
    "Inference": ("freeze", "int8", "ONNX Runtime", "torch.compile", *PEERS, "Floor"),
    "Training step": ("optimize", "netdsl.compile", *PEERS, "Floor"),
}
Contenders = dict[str, Callable[[], object]]


def onnx_runtime(model: nn.Module) -> Callable[..., object]:
    import onnxruntime

    path = scratch_folder() / "model.onnx"
    netdsl.export(model, path)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # A spinning pool would take the cores from the next contender.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options)
    names = [given.name for given in session.get_inputs()]
    return lambda *inputs: session.run(None, {n: x.numpy() for n, x in zip(names, inputs, strict=True)})


def with_floor(contenders: Contenders, macs: int, model: nn.Module) -> dict[str, list[float]]:
    """The floor is the longer of two times: the multiply-adds at the rate of a large product, and reading
    the weight matrices once."""
    matrices = [layer.weight for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    square, weights = torch.randn(SIDE, SIDE), torch.ones(sum(matrix.numel() for matrix in matrices))
    timings = race(
        contenders | {"product": partial(torch.mm, square, square), "read": weights.sum}, rounds=7, least=0.1
    )
    products, reads = timings.pop("product").rounds, timings.pop("read").rounds
    floor = [max(product * macs / SIDE**3, read) for product, read in zip(products, reads, strict=True)]
    return {name: timing.rounds for name, timing in timings.items()} | {"Floor": floor}


def inputs_for(network: netdsl.Network, dims: Dims) -> list[Tensor]:
    """The ids vary, so that a mixture uses all its experts. The two small ids of BERT's segments stay 0."""
    inputs = example_inputs(network, dims)
    for name, x in zip(network.graph.inputs, inputs, strict=False):
        if x.dtype is torch.int64 and name != "segments":
            x.random_(1000)
    return inputs


def measure(name: str, quick: bool) -> list[dict[str, object]]:
    torch.manual_seed(0)
    case, path = CASES[name], EXAMPLES / f"{name}.net"
    network = netdsl.load(path, params=case.params)
    plain = network.build().eval()
    inference: dict[str, Callable[..., object]] = {"Plain": deepcopy(plain)}
    start, frozen = time.perf_counter(), netdsl.freeze(plain)
    ready, inference["freeze"] = time.perf_counter() - start, frozen
    if sum(layer.weight.numel() for layer in plain.modules() if isinstance(layer, nn.Linear)) > 2**22:
        inference["int8"] = netdsl.freeze(plain, quantize="int8")
    training = {"Plain": plain, "optimize": network.build(optimize=True)}
    try:
        inference["ONNX Runtime"] = onnx_runtime(plain)
    except ExportError as refusal:
        print(refusal, file=sys.stderr)
    if not quick:
        inference["torch.compile"] = torch.compile(deepcopy(plain), dynamic=False)
        training["netdsl.compile"] = netdsl.compile(network.build())
    rows = []
    for dims in (case.large, case.small):
        inputs, others = inputs_for(network, dims), peers(name, dims)
        macs = netdsl.profile(path, params=case.params, dims=dims).to_json()["macs"]
        runs = {key: torch.no_grad()(partial(run, *inputs)) for key, run in inference.items()}
        runs |= {key: forward(deepcopy(model), *inputs) for key, model in others.items()}
        # As an option of torch.compile it would come too late, once the weights are traced as inputs.
        with torch._inductor.config.patch(freezing=True):
            tables = {"Inference": with_floor(runs, macs, plain)}
        if not quick:
            steps = {key: training_step(model, *inputs) for key, model in (training | others).items()}
            tables["Training step"] = with_floor(steps, 3 * macs, plain)
        size = " x ".join(map(str, inputs[0].shape))
        if "H" in dims:
            # Convolutions are compiled again for a batch of 1, which would take minutes.
            training.pop("netdsl.compile", None)
        rows.insert(0, {"example": name, "size": size, "ready": ready, **tables})
    return rows


def summarize(rows: list[dict]) -> None:
    """Over all examples and both sizes, with the losses as well as the wins."""
    lines = []
    for name, baseline in (("freeze", "Plain"), ("ONNX Runtime", "Plain"), ("freeze", "ONNX Runtime")):
        timed = [row["Inference"] for row in rows if {name, baseline} <= row["Inference"].keys()]
        ratios = [Timing(each[baseline]).median / Timing(each[name]).median for each in timed]
        figures = [f"{value:.2f}x" for value in (geometric_mean(ratios), min(ratios), max(ratios))]
        lines.append((f"{name} over {baseline}", *figures, f"{sum(r > 1 for r in ratios)} of {len(ratios)}"))
    print_table("Inference, in all", ["", "Geometric mean", "Worst", "Best", "Ahead in"], lines)


def report(rows: list[dict]) -> None:
    for title, columns in COLUMNS.items():
        if title not in rows[0]:
            continue
        lines = []
        for row in rows:
            timings = {name: Timing(rounds) for name, rounds in row[title].items()}
            cells = [ratio(timings["Plain"], timings[name]) if name in timings else "" for name in columns]
            lines.append((row["example"], row["size"], timings["Plain"], *cells))
        heading = f"{title}: speed-up over the plain build, on {torch.get_num_threads()} threads"
        print_table(heading, ["Example", "Input", "Plain", *columns], lines)
    summarize(rows)
    print("\nSeconds to freeze:", ", ".join({f"{row['example']} {row['ready']:.2f}": 0 for row in rows}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="example")
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--write", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.names) - set(CASES):
        parser.error(f"no example is called {' or '.join(sorted(unknown))}")
    if options.write:
        warnings.simplefilter("ignore")
        options.write.write_text(json.dumps(measure(options.names[0], options.quick)))
        return
    rows = []
    RESULTS.mkdir(parents=True, exist_ok=True)
    for name in options.names or CASES:
        print(f"{time.strftime('%X')} {name}", file=sys.stderr)
        path = RESULTS / f"{name}.json"
        flags = ["--quick"] if options.quick else []
        subprocess.run([sys.executable, __file__, name, "--write", path, *flags], check=True)
        rows += json.loads(path.read_text())
    report(rows)


if __name__ == "__main__":
    main()
