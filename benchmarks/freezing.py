"""`netdsl.freeze` beside plain eager torch, ONNX Runtime and, with --compile, frozen `torch.compile`."""

import sys
import time
from collections.abc import Callable
from functools import partial

import onnxruntime
import torch
from measuring import EXAMPLES, print_table, race, ratio, scratch_folder
from torch import Tensor, nn

import netdsl

MODELS = ("resnet18", "resnet50", "mobilenet_v2")


def onnx_runtime(model: nn.Module) -> Callable[[Tensor], object]:
    path = scratch_folder() / "model.onnx"
    netdsl.export(model, path)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # A spinning pool would take the cores from the next contender.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options)
    return lambda x: session.run(None, {session.get_inputs()[0].name: x.numpy()})


def matrix_rate() -> float:
    """Multiply-adds a second in a large matrix product: the floor for any direct convolution."""
    a = torch.randn(1024, 1024)
    return 1024**3 / race({"mm": partial(torch.mm, a, a)})["mm"].median


@torch.no_grad()
def main() -> None:
    rows, rate = [], matrix_rate()
    for name in MODELS:
        network = netdsl.load(EXAMPLES / f"{name}.net")
        model = network.build().eval()
        start = time.perf_counter()
        paths = {"eager": model, "freeze": netdsl.freeze(model)}
        ready = time.perf_counter() - start
        if "--alone" not in sys.argv:
            paths["ONNX Runtime"] = onnx_runtime(model)
            torch.compiler.reset()
            paths["torch.compile"] = torch.compile(network.build().eval(), dynamic=False)
        for batch in (1, 8):
            x = torch.randn(batch, 3, 224, 224)
            with torch._inductor.config.patch(freezing=True):
                eager, *others = race(
                    {key: partial(run, x) for key, run in paths.items()}, least=0.15
                ).values()
            macs = netdsl.profile(EXAMPLES / f"{name}.net", dims={"B": batch, "H": 224, "W": 224}).to_json()[
                "macs"
            ]
            speeds = [ratio(eager, other) for other in others]
            rows.append((name, batch, eager, *speeds, f"{eager.median * rate / macs:.1f}x", f"{ready:.2f} s"))
    headings = ["Model", "Batch", "Eager", *list(paths)[1:], "Floor", "Time to freeze"]
    print_table(f"Inference speed-up over eager torch, on {torch.get_num_threads()} threads", headings, rows)


if __name__ == "__main__":
    import torch._inductor.config

    main()
