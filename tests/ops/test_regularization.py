import pytest
import torch
import torch.nn.functional as F

import netdsl
from tests.support import assert_same, build, codes


def test_dropout_is_torchs_in_training():
    model = build("input: [B, 50]\ndropout(0.3)").train()
    assert_same(model, lambda x: F.dropout(x, 0.3), torch.randn(4, 50, dtype=torch.float64))


@pytest.mark.parametrize("layer", ["dropout(0.5)", "drop_path(0.5)", "sample_normal(x, x)"])
def test_eval_mode_adds_no_noise(layer):
    assert_same(build(f"input: [B, 5]\n{layer}"), lambda x: x, torch.randn(4, 5, dtype=torch.float64))


@pytest.mark.parametrize(("scale_by_keep", "factor"), [(True, 4 / 3), (False, 1.0)])
def test_drop_path_drops_whole_examples(scale_by_keep, factor):
    model = build(f"input: [B, 2, 3]\ndrop_path(0.25, scale_by_keep={scale_by_keep})").train()
    x = torch.randn(2000, 2, 3, dtype=torch.float64, requires_grad=True)
    out = model(x)
    kept = (out[:, :1, :1] != 0).double()
    assert kept.mean().item() == pytest.approx(0.75, abs=0.04)
    torch.testing.assert_close(out, x * kept * factor)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), x)[0], (kept * factor).expand_as(x))


def test_drop_path_can_drop_everything():
    model = build("input: [B, 3]\ndrop_path(1.0)").train()
    assert model(torch.ones(4, 3, dtype=torch.float64)).count_nonzero() == 0


@pytest.mark.parametrize("training", [True, False])
def test_sample_normal_is_a_reparameterised_draw(training):
    model = build(f"input m: [B, 5]\ninput v: [B, 5]\nsample_normal(m, v, in_eval={not training})")

    def oracle(mean, log_var):
        return torch.distributions.Normal(mean, log_var.exp().sqrt()).rsample()

    assert_same(model.train(training), oracle, *torch.randn(2, 4, 5, dtype=torch.float64))


def test_sample_normal_gives_both_inputs_one_width():
    assert netdsl.loads("input: [B, 3]\nsample_normal(linear(), linear(5))").parameter_count == 2 * 20
    assert codes("input: [B, 3]\nsample_normal(linear(4), linear(5))") == ["E_CONSTRAINT"]


@pytest.mark.parametrize("layer", ["dropout(1.5)", "drop_path(-0.1)"])
def test_probabilities_are_bounded(layer):
    assert codes(f"input: [B, 3]\n{layer}") == ["E_ARGUMENT"]


def test_drop_path_refuses_a_scalar():
    assert codes("input: [B, 3]\ndrop_path(mean(x), 0.5)") == ["E_CONSTRAINT"]
