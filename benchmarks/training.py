"""`optimize=True` beside the plain build: the time of a training step, and the activations that it saves."""

import torch
from measuring import EXAMPLES, print_table, race, ratio
from modules import training_step
from torch import Tensor, nn

import netdsl


def saved_bytes(model: nn.Module, x: Tensor) -> int:
    """The storages that autograd holds for the backward pass, each once and without the weights."""
    storages: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        out = model(x)
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    del out
    return sum(size for pointer, size in storages.items() if pointer not in weights)


def llama(width: int, hidden: int, heads: int, kv_heads: int, layers: int = 4) -> netdsl.Network:
    params = {
        "vocab": 256,
        "width": width,
        "hidden": hidden,
        "layers": layers,
        "heads": heads,
        "kv_heads": kv_heads,
    }
    return netdsl.load(EXAMPLES / "llama.net", params=params)


def whole_models() -> None:
    cases = {
        "Llama, width 128, 16 x 128 tokens": (llama(128, 344, 4, 4), torch.randint(256, (16, 128))),
        "Llama, width 128, 2 x 32 tokens": (llama(128, 344, 4, 4), torch.randint(256, (2, 32))),
        "Llama, width 512, 8 x 128 tokens": (llama(512, 1368, 8, 8), torch.randint(256, (8, 128))),
        "The same, with 2 KV heads": (llama(512, 1368, 8, 2), torch.randint(256, (8, 128))),
        "GPT-2, 4 layers of width 256, 8 x 128 tokens": (
            netdsl.load(EXAMPLES / "gpt2.net", params={"vocab": 256, "width": 256, "layers": 4, "heads": 4}),
            torch.randint(256, (8, 128)),
        ),
    }
    rows = []
    for name, (network, x) in cases.items():
        plain, lean = network.build(), network.build(optimize=True)
        before, after = race(
            {"plain": training_step(plain, x), "lean": training_step(lean, x)}, rounds=21
        ).values()
        rows.append(
            (name, before, ratio(before, after), f"{saved_bytes(lean, x) / saved_bytes(plain, x):.2f}x")
        )
    print_table(
        "A training step with optimize=True", ["Model", "Plain", "Speed-up", "Saved activations"], rows
    )


def gated_blocks() -> None:
    rows = []
    for width in (256, 512):
        x = torch.randn(16, 128, width, requires_grad=True)
        gated = netdsl.loads(f"swiglu(glu_width({width}))", input_shape=x.shape)
        gelu = netdsl.loads(f"feed_forward({4 * width}, bias=False)", input_shape=x.shape)
        models = {"gelu": gelu.build(), "plain": gated.build(), "lean": gated.build(optimize=True)}
        timings = race({name: training_step(model, x) for name, model in models.items()}, rounds=21)
        saved = saved_bytes(models["lean"], x) / saved_bytes(models["plain"], x)
        rows.append(
            (width, *(ratio(timings[name], timings["gelu"]) for name in ("plain", "lean")), f"{saved:.2f}x")
        )
    headings = ["Width", "Plain SwiGLU", "Optimised", "Saved activations, beside plain SwiGLU"]
    print_table("Time of a SwiGLU step, over that of a GELU block with as many parameters", headings, rows)


if __name__ == "__main__":
    whole_models()
    gated_blocks()
