"""`netdsl.freeze` beside eager torch, ONNX Runtime and frozen `torch.compile`. --alone skips those two."""

import sys
import time
from collections.abc import Callable
from functools import partial

import onnxruntime
import torch
import torch._inductor.config
from measuring import EXAMPLES, Timing, print_table, race, ratio, scratch_folder
from torch import Tensor, nn

import netdsl

# A product of this size gives the rate of multiply-adds, which is the floor for a direct convolution.
SIDE = 1024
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


@torch.no_grad()
def main() -> None:
    rows, matrix = [], torch.randn(SIDE, SIDE)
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
            contenders = {key: partial(run, x) for key, run in paths.items()}
            with torch._inductor.config.patch(freezing=True):
                eager, *others, product = race(
                    contenders | {"product": partial(torch.mm, matrix, matrix)}, least=0.15
                ).values()
            macs = netdsl.profile(EXAMPLES / f"{name}.net", dims={"B": batch, "H": 224, "W": 224}).to_json()[
                "macs"
            ]
            floor = Timing([seconds * macs / SIDE**3 for seconds in product.rounds])
            speeds = [ratio(eager, other) for other in others]
            rows.append((name, batch, eager, *speeds, ratio(eager, floor), f"{ready:.2f} s"))
    headings = ["Model", "Batch", "Eager", *list(paths)[1:], "Floor", "Time to freeze"]
    print_table(f"Inference speed-up over eager torch, on {torch.get_num_threads()} threads", headings, rows)


if __name__ == "__main__":
    main()
