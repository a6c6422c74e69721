from pathlib import Path

import pytest
import torch
from torch import nn

import netdsl
from netdsl.runtime.exporting import exported_program
from tests.generation.support import build_pair, recomputed, standalone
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
        ("input x: [B, T, 3]\ninput s: [B, 1, 5]\nlstm(x, 5, state=s)", "E_CONSTRAINT"),
        ("input x: [B, T, 3]\ninput s: [B, 1, 5]\ngru(x, 5, layers=2, state=s)", "E_CONSTRAINT"),
        ("input x: [B, T, 3]\ninput s: int64[B, 1, 5]\ngru(x, 5, state=s)", "E_DTYPE"),
        ("input x: [B, T, 3]\ninput keep: [B, T]\ngru(x, 5, mask=keep)", "E_DTYPE"),
        ("input x: [B, 4, 3]\ninput keep: bool[B, 5]\ngru(x, 5, mask=keep)", "E_CONSTRAINT"),
    ],
)
def test_refusals(source, code):
    assert codes(source) == [code]


KINDS = {"lstm": nn.LSTM, "gru": nn.GRU, "rnn": nn.RNN}
# No padding, on the right, on the left, holes, and nothing but padding.
KEEP = torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0], [0, 0, 0, 1], [0, 1, 0, 1], [0, 0, 0, 0]]).bool()


def program(name, bidirectional, has_state, has_mask, return_state):
    """Its source, and inputs for it."""
    state = (*[2][: name == "lstm"], 4 if bidirectional else 2, 6)
    inputs = {"x": ("[B, T, 3]", torch.randn(5, 4, 3, dtype=torch.float64))}
    if has_state:
        inputs["state"] = f"[B, {str(state)[1:-1]}]", torch.randn(5, *state, dtype=torch.float64)
    if has_mask:
        inputs["mask"] = "bool[B, T]", KEEP
    lines = [f"input {key}: {declared}" for key, (declared, _) in inputs.items()]
    ports = "".join(f", {key}={key}" for key in list(inputs)[1:])
    layer = f"{name}(x, 6, layers=2, bidirectional={bidirectional}{ports}, return_state={return_state})"
    lines += ["output y", "output end", f"y, end = {layer}"] if return_state else [layer]
    return "\n".join(lines), {key: value for key, (_, value) in inputs.items()}


def each_row_alone(network, x, state=None, mask=None):
    is_lstm, outs, ends = isinstance(network, nn.LSTM), [], []
    directions = 2 if network.bidirectional else 1
    for row in range(len(x)):
        keep = torch.ones(x.shape[1], dtype=torch.bool) if mask is None else mask[row]
        end = x.new_zeros(*[2][:is_lstm], 2 * directions, 6) if state is None else state[row]
        outs.append(x.new_zeros(x.shape[1], 6 * directions))
        if keep.any():
            outs[-1][keep], end = network(x[row, keep], tuple(end) if is_lstm else end)
        ends.append(torch.stack(end) if isinstance(end, tuple) else end)
    return torch.stack(outs), torch.stack(ends)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize(("has_mask", "return_state"), [(0, False), (0, True), (1, False), (1, True)])
def test_each_row_gives_what_torch_gives_it_alone(name, bidirectional, has_state, has_mask, return_state):
    source, inputs = program(name, bidirectional, has_state, has_mask, return_state)
    model, network = build(source), KINDS[name](3, 6, 2, bidirectional=bidirectional).double()
    network.load_state_dict(model.n0.state_dict())

    def oracle(*tensors):
        return each_row_alone(network, **dict(zip(inputs, tensors, strict=True)))[: 2 if return_state else 1]

    assert_same(model, oracle, *inputs.values())


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("has_more", [False, True])
def test_a_masked_layer_works_with_torchs_tools(name, has_more):
    source, inputs = program(name, has_more, has_more, True, has_more)
    model, inputs = build(source, "float32"), [x if x is KEEP else x.float() for x in inputs.values()]
    inputs[0][~KEEP] = torch.nan
    wanted = model(*inputs)
    sum(y.sum() for y in (wanted.values() if has_more else [wanted])).backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
    for other in (
        torch.fx.symbolic_trace(model),
        netdsl.freeze(model, engine="torch"),
        exported_program(model).module(),
    ):
        torch.testing.assert_close(other(*inputs), wanted)
    with torch.autocast("cpu", torch.bfloat16), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        torch.testing.assert_close(model(*inputs), wanted, atol=0.1, rtol=0.1, check_dtype=False)
    empty = model(*(x[:0] for x in inputs))
    assert (empty["y"] if has_more else empty).shape[:2] == (0, 4)


def test_a_masked_bidirectional_lstm_exports_to_onnx(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    source, inputs = program("lstm", True, False, True, True)
    model, x = build(source, "float32"), inputs["x"].float()
    netdsl.export(model, tmp_path / "a.onnx")
    session = runtime.InferenceSession(tmp_path / "a.onnx")
    found = session.run(None, {"x": x.numpy(), "mask": KEEP.numpy()})
    torch.testing.assert_close(list(map(torch.from_numpy, found)), list(model(x, KEEP).values()))


def test_a_state_decides_the_width():
    assert build("input x: [B, T, 3]\ninput s: [B, 1, 5]\ngru(x, state=s)").n0.hidden_size == 5


def test_one_shared_layer_encodes_and_decodes():
    model = build(
        "input a: [B, S, 3]\ninput b: [B, T, 3]\nlayer = shared(gru, 5)\n"
        "_, state = layer(a, return_state=True)\nlayer(b, state=state)"
    )
    a, b = torch.randn(2, 2, 4, 3, dtype=torch.float64)
    torch.testing.assert_close(model(a, b), model.layer(torch.cat((a, b), 1))[0][:, 4:])


def test_seq2seq_generates_for_each_row_what_it_would_alone():
    text = (Path(__file__).parents[2] / "examples/seq2seq.net").read_text()
    text = text.replace("8000", "11").replace("256", "4").replace("512", "6")
    assert not netdsl.loads(text).diagnostics
    plain, model = build_pair(text)
    source, keep = torch.randint(11, (4, 4)), KEEP[:4]
    prompts = [torch.randint(11, (length,)) for length in (1, 3, 2, 1)]

    def alone(row):
        _, state = plain.encoder.lstm(plain.encoder.embed(source[row, keep[row]])[None])
        return lambda ids: plain.head(plain.decoder(plain.embed(ids), state)[0])

    wanted = [recomputed(alone(row), prompt[None], 6)[0] for row, prompt in enumerate(prompts)]
    for each in (model, standalone(text, plain)):
        torch.testing.assert_close(each.generate(prompts, 6, source=source, keep=keep), wanted)
    torch.testing.assert_close(plain(source, keep, wanted[3].expand(4, -1))[3], alone(3)(wanted[3][None])[0])


def test_steps_skip_what_a_mask_hides():
    plain, model = build_pair("input x: [B, T, 3]\ninput keep: bool[B, T]\nlstm(x, 5, layers=2, mask=keep)")
    x, cache = torch.randn(5, 4, 3, dtype=torch.float64), model.new_cache()
    steps = [model.step(x[:, part], KEEP[:, part], cache) for part in (slice(2), slice(2, 3), slice(3, 4))]
    torch.testing.assert_close(torch.cat(steps, 1), plain(x, KEEP))
