"""The plain build beside hand-written torch. Arguments choose the cases that start with them."""

import sys
from collections.abc import Callable
from functools import partial

import by_hand
import torch
from measuring import EXAMPLES, print_table, race, ratio
from torch import Tensor, nn

import netdsl


def forward(model: nn.Module, *inputs: Tensor) -> Callable[[], object]:
    return torch.no_grad()(partial(model.eval(), *inputs))


def training_step(model: nn.Module, *inputs: Tensor) -> Callable[[], object]:
    """Forward and backward. The optimizer's work is the same for every contender."""
    model.train()

    def step() -> None:
        model.zero_grad()
        out = model(*inputs)
        outputs = out if isinstance(out, dict) else {"result": out}
        loss = outputs["loss"] if "loss" in outputs else sum(x.square().mean() for x in outputs.values())
        loss.backward()

    return step


def cases() -> dict[str, tuple[netdsl.Network, Callable[[], nn.Module], tuple[Tensor, ...]]]:
    mlp = netdsl.loads(by_hand.MLP_NET)
    resnet, gpt2, clip, gcn, fno = (
        netdsl.load(EXAMPLES / f"{name}.net") for name in ("resnet18", "gpt2", "clip", "gcn", "fno")
    )
    return {
        "MLP, batch 1": (mlp, by_hand.mlp, (torch.randn(1, 64),)),
        "MLP, batch 256": (mlp, by_hand.mlp, (torch.randn(256, 64),)),
        "ResNet-18, batch 1": (resnet, by_hand.resnet18, (torch.randn(1, 3, 224, 224),)),
        "ResNet-18, batch 8": (resnet, by_hand.resnet18, (torch.randn(8, 3, 224, 224),)),
        "GPT-2, 128 tokens": (gpt2, by_hand.GPT2, (torch.randint(50257, (1, 128)),)),
        "CLIP with its loss, batch 2": (
            clip,
            by_hand.Clip,
            (torch.randn(2, 3, 224, 224), torch.randint(49408, (2, 77))),
        ),
        "Graph network, 2,708 nodes": (
            gcn,
            by_hand.GCN,
            (torch.randn(2708, 1433), *torch.randint(2708, (2, 10556))),
        ),
        "Fourier operator, 8 x 64 x 64": (fno, by_hand.FNO, (torch.randn(8, 3, 64, 64),)),
    }


def main() -> None:
    rows = []
    for name, (network, write, inputs) in cases().items():
        if not name.startswith(tuple(sys.argv[1:]) or ""):
            continue
        models = {"built": network.build(), "by hand": write()}
        assert network.parameter_count == sum(weight.numel() for weight in models["by hand"].parameters())
        races = (
            race({key: work(model, *inputs) for key, model in models.items()}, rounds=7)
            for work in (forward, training_step)
        )
        rows.append((name, *(f"{ratio(*t.values())} of {t['by hand']}" for t in races)))
    print_table(
        "Time of the plain build, over that of hand-written torch",
        ["Model", "Forward", "Training step"],
        rows,
    )


if __name__ == "__main__":
    main()
