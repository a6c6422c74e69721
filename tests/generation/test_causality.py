"""What the proof refuses, and how it says so."""

import json
import subprocess
import sys

import pytest
import torch

import netdsl
from netdsl.diagnostics.diagnostic import apply_edits
from netdsl.operators.registry import Registry
from netdsl.tools.cli import main
from tests.generation.support import build_pair, in_steps, language_model, random_ids


def refusal(source, **options):
    network = netdsl.loads(source, **options)
    with pytest.raises(netdsl.CheckError) as caught:
        network.to_python(generate=True)
    return caught.value


LOOKS_AHEAD = [
    "attention(3, name='bad')",
    "attention(3, window_size=2, name='bad')",
    "transformer_block(3, name='bad')",
    "latent_attention(3, 5, causal=False, name='bad')",
    "scaled_dot_product(x, x, x, name='bad')",
    "cross_attention(x, x, 3, name='bad')",
    "a, b = joint_attention(x, x, 3, name='bad')\na + b",
    "lstm(5, bidirectional=True, name='bad')",
    "conv1d(5, 3, padding=1, channels_last=True, name='bad')",
    "conv1d(5, 3, causal=True, padding_mode='reflect', channels_last=True, name='bad')",
    "conv1d(5, 3, causal=True, padding_mode='circular', channels_last=True, name='bad')",
    "deconv1d(5, 3, padding=1, channels_last=True, name='bad')",
    "softmax(1, name='bad')",
    "l2_norm(-2, name='bad')",
    "roll(1, name='bad')",
    "pad(0, 0, -1, 1, name='bad')",
    "x + mean(x, 1, keepdim=True, name='bad')",
    "x + unsqueeze(pool_tokens('last', name='bad'), 1)",
    "batch_norm(axis=-1, track_running_stats=False, name='bad')",
    "transpose(1, 2)\ngroup_norm(3, name='bad')\ntranspose(1, 2)",
    "transpose(1, 2)\nmax_pool(3, stride=1, padding=1, name='bad')\ntranspose(1, 2)",
    "transpose(1, 2)\nreshape(T, 12, name='bad')",
    "reshape(12, T, name='bad')\ntranspose(1, 2)",
    "matmul(x, transpose(1, 2), name='bad') @ x",
    "x @ matmul(transpose(1, 2), x, name='bad')",
    "einsum('btd,bsd->btd', x, x, name='bad')",
]


@pytest.mark.parametrize("body", LOOKS_AHEAD)
def test_names_the_layer_that_reads_later_positions(body):
    source = language_model(f"x = identity()\n{body}")
    first = refusal(source).diagnostics[0]
    assert first.code == "E_CONSTRAINT"
    assert "`bad`" in first.message and "name='bad'" in first.span.text and first.fixes
    # The oracle: a change of the later tokens reaches the first position.
    torch.manual_seed(0)
    plain, ids = netdsl.loads(source, dtype="float64").build().eval(), random_ids(length=7)
    changed = torch.cat((ids[:, :1], 28 - ids[:, 1:]), dim=1)
    assert not torch.allclose(plain(ids)[:, 0], plain(changed)[:, 0], rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("x / T", "their number"),
        ("x[:, -1]", "leaves no axis T"),
        ("x[:, 1:]", "T - 1"),
        ("cls_token()", "T + 1"),
        ("concat(x, x)", "2 * T"),
        ("conv1d(5, 2, stride=2, causal=True, channels_last=True)", "stride"),
        ("x + parameter(19, 12)[:, 1 : T + 1]", "(slice)"),
        ("x + parameter(19, 12)[:, -T:]", "(slice)"),
        ("attention(x, 3, causal=True, score_bias=softmax(relative_bias(3)))", "(softmax)"),
        ("attention(x, 3, causal=True, score_bias=transpose(linear(x, 1), 1, 2))", "relative_bias"),
        ("attention(x, 3, causal=True, score_bias=transpose(relative_bias(3), 2, 3))", "(transpose)"),
        ("attention(x, 3, causal=True, score_bias=constant(T, T))", "(constant)"),
        ("mix = shared(attention, heads=3, causal=True)\nmix(x) + mix(parameter(x, 1, 12))", "shared"),
    ],
)
def test_refuses_what_a_step_could_not_reproduce(body, words):
    error = refusal(language_model(f"x = identity()\n{body}"))
    assert error.code == "E_CONSTRAINT" and len(error.diagnostics) == 1
    assert words in str(error)


@pytest.mark.parametrize(
    "layer",
    [
        "attention(3)",
        "transformer_block(3, causal=False)",
        "gru(12, bidirectional=True)",
        "conv1d(12, 3, padding=1, channels_last=True)",
    ],
)
def test_the_offered_edit_makes_a_layer_in_a_loop_causal(layer):
    source = language_model(f"def block(x):\n    {layer}\nfor _ in range(3):\n    block(name='h')")
    (error,) = refusal(source).diagnostics
    assert error.line == 4 and "`h.0.n0`" in error.message
    plain, model = build_pair(apply_edits(source, error.fixes[0].edits))
    torch.testing.assert_close(in_steps(model, random_ids(), 1), plain(random_ids()))


@pytest.mark.parametrize(
    ("source", "line", "words"),
    [
        ("# Fixed.\ninput ids: int64[B, 16]\nembedding(7, 5)", 2, "int64[B, T]"),
        ("input x: [B, T, 3]\ninput m: bool[B, T, T]\nattention(x, 1, causal=True, mask=m)", 2, "`m`"),
        ("input: [B, T, 3]\nparameter(5)", 2, "the output"),
    ],
)
def test_inputs_and_outputs_need_one_sequence_axis(source, line, words):
    error = refusal(source)
    assert (error.code, error.diagnostics[0].line) == ("E_CONSTRAINT", line)
    assert words in str(error)


@pytest.mark.parametrize("name", ["generate", "step", "new_cache"])
def test_a_layer_cannot_take_the_name_of_a_method(name):
    source = language_model(f"linear(5, name='{name}')")
    error = refusal(source)
    assert (error.code, error.diagnostics[0].line) == ("E_NAME", 3)


def test_other_names_of_the_generated_code_are_free():
    source = (
        "input cache: int64[B, T]\ninput eos: [B, 1, 5]\ndef Cache(x):\n    wanted = gru(5, name='step')\n"
        "result = embedding(cache, 29, 5) + eos\nlast_only = Cache(name='cache')\nlinear(29)"
    )
    plain, model = build_pair(source)
    ids, extra = random_ids(), torch.randn(2, 1, 5).double()
    torch.testing.assert_close(model.step(ids, extra, model.new_cache()), plain(cache=ids, eos=extra))
    assert torch.equal(model.generate(ids, 1, eos_2=extra)[:, -1], plain(ids, extra)[:, -1].argmax(-1))


PLUGIN = """
from netdsl.operators import Operator, method

class Total(Operator):
    '''A running total.'''
    identity = "total@1"
    ports = "x[B, ..., D] -> out[B, ..., D]"
    works_on = "last"
    {}
    def torch(self, a):
        return method(a.x, "cumsum", -1)
"""


def test_a_plugin_is_causal_only_if_it_says_so(tmp_path):
    source = language_model("total()\ngru(5)")
    (silent := tmp_path / "silent.py").write_text(PLUGIN.format(""))
    (declared := tmp_path / "declared.py").write_text(PLUGIN.format("mixes = (-1,)"))
    assert "(total) is not declared to be causal" in str(refusal(source, plugins=[silent]))
    plain, model = build_pair(source, plugins=[declared])
    torch.testing.assert_close(in_steps(model, random_ids(), 1), plain(random_ids()))


def test_every_example_of_an_operator_is_refused_or_steps_correctly():
    admitted = 0
    for source in (example for operator in Registry().operators() for example in operator.examples):
        try:
            plain, model = build_pair(source)
        except netdsl.CheckError:
            continue
        network = netdsl.loads(source, dtype="float64")
        shapes = [spec.shape for spec in network.outputs.values()]
        time = next(size for size in shapes[0][1:] if isinstance(size, str))
        specs = list(network.inputs.values())
        sizes = [[6 if isinstance(size, str) else size for size in spec.shape] for spec in specs]
        inputs = [
            (3 * torch.rand(size)).to(getattr(torch, s.dtype)) for size, s in zip(sizes, specs, strict=True)
        ]
        cache, results = model.new_cache(), []
        for at in range(6):
            pairs = zip(inputs, specs, strict=True)
            pieces = [x.narrow(s.shape.index(time), at, 1) if time in s.shape else x for x, s in pairs]
            results.append(model.step(*pieces, cache))
        torch.testing.assert_close(torch.cat(results, shapes[0].index(time)), plain(*inputs), msg=source)
        admitted += 1
    assert admitted > 70


def test_the_command_reports_a_refusal_and_writes_nothing(tmp_path, capsys):
    (path := tmp_path / "model.net").write_text(language_model("attention(3)"))
    assert main(["build", str(path), "--generate"]) == 1
    assert "model.net:3:1" in capsys.readouterr().err
    assert main(["build", str(path), "--generate", "--format", "json"]) == 1
    assert json.loads(capsys.readouterr().out)["diagnostics"][0]["code"] == "E_CONSTRAINT"
    assert not path.with_suffix(".py").exists()


def test_the_proof_and_the_generated_text_need_no_torch():
    code = (
        "import netdsl, sys; netdsl.load('examples/llama.net').to_python(generate=True); print(*sys.modules)"
    )
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "netdsl.analysis.causality" in modules.split() and "torch" not in modules.split()


STATEFUL_PLUGIN = """
from netdsl.operators import Operator, call, method
from netdsl.operators.stepping import CACHE

def running_total(x, cache):
    if cache is None:
        return x.cumsum(1)
    state = cache.state()
    state["totals"] = x.cumsum(1) + (state["totals"][:, -1:] if state else 0)
    return state["totals"]

class Total(Operator):
    '''A running total.'''
    identity = "total@1"
    ports = "x[B, T, D] -> out[B, T, D]"
    mixes = (-1,)
    def torch(self, a):
        return method(a.x, "cumsum", 1)
    def cached(self, a, time):
        return call(running_total, a.x, CACHE)
"""


def test_a_plugin_keeps_a_state_of_its_own(tmp_path):
    (plugin := tmp_path / "total.py").write_text(STATEFUL_PLUGIN)
    plain, model = build_pair(language_model("total()\ntanh()\ntotal()"), plugins=[plugin])
    torch.testing.assert_close(in_steps(model, random_ids(), 2), plain(random_ids()))
