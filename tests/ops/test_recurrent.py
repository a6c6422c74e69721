import pytest
import torch
from torch import nn

import netdsl
from tests.support import assert_same, build, codes


@pytest.mark.parametrize(("name", "module"), [("lstm", nn.LSTM), ("gru", nn.GRU), ("rnn", nn.RNN)])
@pytest.mark.parametrize(
    "options", [{}, {"bias": False}, {"num_layers": 3, "bidirectional": True, "dropout": 0.5}], ids=str
)
def test_matches_torchs_layer_with_its_state_dict(name, module, options):
    keywords = "".join(f", {key.removeprefix('num_')}={value}" for key, value in options.items())
    source = f"input: [B, T, 3]\n{name}(5{keywords})"
    model, oracle = build(source).train(), module(3, 5, batch_first=True, **options).double()
    oracle.load_state_dict({key.removeprefix("n0."): value for key, value in model.state_dict().items()})
    assert_same(model, lambda x: oracle(x)[0], torch.randn(2, 7, 3, dtype=torch.float64))
    assert netdsl.loads(source).parameter_count == sum(weight.numel() for weight in oracle.parameters())


def test_rnn_matches_a_loop_over_positions():
    model = build('input: [B, T, 3]\nrnn(5, nonlinearity="relu", bias=False)')

    def loop(x):
        states = [x.new_zeros(2, 5)]
        for step in x.unbind(1):
            states.append(torch.relu(step @ model.n0.weight_ih_l0.T + states[-1] @ model.n0.weight_hh_l0.T))
        return torch.stack(states[1:], dim=1)

    assert_same(model, loop, torch.randn(2, 7, 3, dtype=torch.float64))


def test_hidden_is_half_of_a_bidirectional_output():
    assert build("input: [B, T, 3]\noutput: [B, T, 10]\ngru(bidirectional=True)").n0.hidden_size == 5


@pytest.mark.parametrize(
    ("source", "code"),
    [
        ("input: [B, T, 3]\noutput: [B, T, 9]\nlstm(bidirectional=True)", "E_CONSTRAINT"),
        ("input: [B, 3]\nlstm(5)", "E_CONSTRAINT"),
        ("input: [B, 3, T]\nlstm(5)", "E_CONSTRAINT"),
        ("input: [B, T, 3]\nlstm(5, dropout=0.1)", "E_ARGUMENT"),
        ("input: int64[B, T, 3]\nlstm(5)", "E_DTYPE"),
    ],
)
def test_refusals(source, code):
    assert codes(source) == [code]
