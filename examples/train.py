"""Trains a small GPT-2 to reverse lists of digits. It needs only netdsl and torch, and makes its own data.

Run it with `python examples/train.py`.
"""

from pathlib import Path

import torch

import netdsl

SIZE = {"vocab": 10, "width": 48, "layers": 1, "heads": 4}
DIGITS = 6
STEPS = 250


def train(model: torch.nn.Module) -> None:
    """Each text is some random digits and then the same digits backwards. Only the second half is scored."""
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=4e-3, total_steps=STEPS)
    for step in range(STEPS):
        digits = torch.randint(10, (32, DIGITS))
        text = torch.cat([digits, digits.flip(1)], dim=1)
        labels = text.masked_fill(torch.arange(2 * DIGITS) < DIGITS, -100)
        loss = model(text, labels=labels)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % 40 == 0:
            print(f"step {step:3}  loss {loss.item():.3f}")


@torch.no_grad()
def complete(model: torch.nn.Module, digits: torch.Tensor) -> torch.Tensor:
    text = digits
    for _ in range(DIGITS):
        text = torch.cat([text, model(text)[:, -1:].argmax(-1)], dim=1)
    return text[:, DIGITS:]


def main() -> None:
    torch.manual_seed(0)
    net = netdsl.load(Path(__file__).with_name("gpt2.net"), params=SIZE)
    print(net, end="\n\n")
    model = net.build(optimize=True)
    train(model)

    digits = torch.randint(10, (500, DIGITS))
    answers = complete(model.eval(), digits)
    print()
    for question, answer in zip(digits[:3].tolist(), answers[:3].tolist(), strict=True):
        print(question, "->", answer)
    right = (answers == digits.flip(1)).all(dim=1)
    print(f"{right.float().mean():.0%} of {len(right)} new lists come out reversed")


if __name__ == "__main__":
    main()
