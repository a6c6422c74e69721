"""The plain build beside hand-written torch."""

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
        first = next(iter(out.values())) if isinstance(out, dict) else out
        first.float().square().mean().backward()

    return step


def main() -> None:
    cases = {
        "MLP, batch 1": (netdsl.loads(by_hand.MLP_NET), by_hand.mlp, torch.randn(1, 64)),
        "MLP, batch 256": (netdsl.loads(by_hand.MLP_NET), by_hand.mlp, torch.randn(256, 64)),
        "ResNet-18, batch 1": (
            netdsl.load(EXAMPLES / "resnet18.net"),
            by_hand.resnet18,
            torch.randn(1, 3, 224, 224),
        ),
        "ResNet-18, batch 8": (
            netdsl.load(EXAMPLES / "resnet18.net"),
            by_hand.resnet18,
            torch.randn(8, 3, 224, 224),
        ),
        "GPT-2, 128 tokens": (
            netdsl.load(EXAMPLES / "gpt2.net"),
            by_hand.GPT2,
            torch.randint(50257, (1, 128)),
        ),
    }
    rows = []
    for name, (network, write, x) in cases.items():
        models = {"built": network.build(), "by hand": write()}
        assert network.parameter_count == sum(weight.numel() for weight in models["by hand"].parameters())
        races = (
            race({key: work(model, x) for key, model in models.items()}, rounds=21)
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
