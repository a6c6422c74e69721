"""The speed of profile, diff, sweep and fit, and how near the estimates of memory are to measurement."""

import argparse
import sys

from measuring import EXAMPLES, hndl_check_command, netdsl_command, print_table, process, race, ratio

GPT2 = EXAMPLES / "gpt2.net"
_TOKENS, _IMAGES = {"B": 2, "T": 128}, {"B": 2, "H": 224, "W": 224}
#: The examples as they are written, but for the two that would need many gigabytes.
SIZES = {
    "bert": ({}, _TOKENS),
    "convnext": ({}, _IMAGES),
    "dcgan": ({}, {"B": 8}),
    "dit": ({"layers": 2}, {"B": 2}),
    "gpt2": ({}, _TOKENS),
    "llama": ({}, _TOKENS),
    "lstm_tagger": ({}, _TOKENS),
    "mixtral": ({"layers": 2, "width": 512, "hidden": 1792, "vocab": 4000}, _TOKENS),
    "mobilenet_v2": ({}, _IMAGES),
    "resnet18": ({}, _IMAGES),
    "resnet50": ({}, _IMAGES),
    "siamese": ({}, _IMAGES),
    "swiglu": ({}, {"B": 8}),
    "t5": ({}, _TOKENS | {"S": 256}),
    "unet": ({}, {"B": 1, "H": 128, "W": 128}),
    "vae": ({}, {"B": 8}),
    "vit": ({}, {"B": 1}),
    "whisper": ({}, {"B": 1, "T": 128, "Frames": 3000}),
}


def against_check() -> None:
    rows = []
    for name, change in (("gpt2", "width=384"), ("resnet50", "width=32"), ("mixtral", "experts=4")):
        path = EXAMPLES / f"{name}.net"
        commands = {"check": [], "profile": [], "diff": ["--set", change]}
        times = race({c: process(netdsl_command(c, path, *more)) for c, more in commands.items()}, 15, 0)
        ratios = [ratio(times[command], times["check"]) for command in ("profile", "diff")]
        rows.append([path.name, times["check"], *ratios])
    print_table("Whole processes", ["Program", "check", "profile", "diff"], rows)


def against_hndl() -> None:
    grid = ["--set", "width=384..1560:24", "--set", "layers=3..22", "--dim", "B=8", "--dim", "T=1024"]
    commands = {
        "sweep of 1,000 GPT-2 variants": netdsl_command("sweep", GPT2, *grid),
        "fit of GPT-2's width": netdsl_command("fit", GPT2, "--vary", "width", "--parameters", "350M"),
    }
    contenders = {name: process(command) for name, command in commands.items()}
    times = race(contenders | {"hndl": process(hndl_check_command())}, 3, 0)
    rows = [[name, times[name], ratio(times[name], times["hndl"])] for name in commands]
    print_table(f"Against `hndl check` ({times['hndl']})", ["Command", "Time", "Ratio"], rows)


def accuracy() -> None:
    sys.path.append(str(EXAMPLES.parent))
    import netdsl
    from tests.sizing.measuring import build, peak_activations, random_inputs, saved_activations

    rows = []
    for name, (params, dims) in SIZES.items():
        network = netdsl.load(EXAMPLES / f"{name}.net", params=params, dims=dims)
        costs, inputs, model = netdsl.profile(network).total, random_inputs(network), build(network)
        rows.append([name, " ".join(f"{key}={value}" for key, value in (params | dims).items())])
        estimates = costs.peak_activation_bytes, costs.saved_activation_bytes
        for estimate, measure in zip(estimates, (peak_activations, saved_activations), strict=True):
            measured = measure(model, inputs)
            rows[-1] += [f"{measured / 2**20:,.2f}", f"{int(estimate) / measured - 1:+.1%}"]
    headings = ["Example", "Settings", "Peak, MiB", "Estimate", "Saved, MiB", "Estimate"]
    print_table("Measured activations, and the error of each estimate", headings, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", action="store_true", help="measure memory in place of speed")
    if parser.parse_args().memory:
        accuracy()
    else:
        against_check()
        against_hndl()
