"""A saved model keeps the versions of the operators that it was built with."""

from pathlib import Path

import pytest
import torch

import netdsl

#: Written at commit e045ea0. Axis 1 and the last axis both have the size of the channels.
SAVED = Path(__file__).with_name("first_versions.safetensors")
SOURCE = "input: [B, {rows}, 2]\nlinear(3)\nprelu{pin}(3)\nsnake{pin}(3)"


def test_a_released_model_keeps_its_channels_on_axis_1():
    model, x = netdsl.restore(SAVED), -3 * torch.rand(4, 3, 2)
    h = torch.nn.functional.prelu(model.n0(x), model.n1.weight)
    alpha = model.n2.alpha[:, None]
    torch.testing.assert_close(model(x), h + (alpha * h).sin() ** 2 / alpha)


def test_its_weights_fit_only_a_program_that_computes_the_same():
    netdsl.loads(SOURCE.format(rows=3, pin="@1")).build(weights=SAVED)
    with pytest.raises(netdsl.CheckError, match="prelu@1"):
        netdsl.loads(SOURCE.format(rows=3, pin="")).build(weights=SAVED)


def test_versions_that_build_the_same_layer_fit(tmp_path):
    old = netdsl.loads(SOURCE.format(rows=5, pin="@1")).build()
    netdsl.save(old, tmp_path / "old.safetensors")
    new, x = (
        netdsl.loads(SOURCE.format(rows=5, pin="")).build(weights=tmp_path / "old.safetensors"),
        torch.randn(2, 5, 2),
    )
    torch.testing.assert_close(new(x), old(x))
