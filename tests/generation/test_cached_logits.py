"""Whatever the compiler admits, its cached steps must give the logits of the plain model's full pass."""

import copy
import io

import pytest
import torch

import netdsl
from tests.generation.support import (
    VOCAB,
    WIDTH,
    build_pair,
    in_steps,
    language_model,
    random_ids,
    recomputed,
)

HEADS = 'q = rearrange(linear(x, 16), "b t (h d) -> b h t d", h=4)\n'
HEADS += "k = transpose(reshape(linear(x, 8), T, 2, 4), 1, 2)\n"
MERGE = '\nrearrange("b h t d -> b t (h d)")'
ATTENTION = [
    "",
    "kv_heads=1",
    "window_size=1",
    "window_size=3, kv_heads=1, rope=True",
    "alibi=True",
    "alibi=True, window_size=4",
    "logit_softcap=2.0, kv_heads=1, scale=0.7",
    "qk_norm='rms_norm', rope=True, head_dim=6, dropout=0.5",
    "qk_norm='l2_norm', equalized=True",
    "rope=True, rope_interleaved=True",
    "rope=True, rope_dim=2",
    *(
        f"rope=True, rope_scaling='{kind}', rope_scale=4.0"
        + ", rope_original_length=8" * (kind in ("yarn", "llama3"))
        for kind in ("linear", "ntk", "yarn", "llama3")
    ),
    "score_bias=relative_bias(3, buckets=6, max_distance=7, bidirectional=False)",
    "score_bias=2 * relative_bias(3) + relative_bias(3), window_size=3",
    "mask=cast(ids - 3, 'bool')",
    "mask=unsqueeze(cast(clamp(ids - 9, min=0), 'bool'), 1), window_size=3",
]
BODIES = [
    *(f"attention(3, causal=True, {options})" for options in ATTENTION),
    "attention(3, causal=True, rope=True)\nattention(3, causal=True, rope=True, rope_theta=50.0)",
    "attention(3, causal=True, rope=True, rope_dim=2)\nattention(2, causal=True, rope=True, rope_dim=2)",
    "attention(3, causal=True, rope=True, rope_scaling='linear', rope_scale=2.0)\n"
    "attention(3, causal=True, rope=True, rope_scaling='ntk', rope_scale=2.0)",
    "transformer_block(3, causal=True, rope=True, ffn_kind='swiglu', norm='rms_norm', layer_scale=True)",
    "latent_attention(3, 5)",
    "latent_attention(2, 5, q_lora_rank=7, qk_rope_head_dim=4, v_head_dim=3, rope_interleaved=True)",
    "latent_attention(2, 5, qk_rope_head_dim=2, softmax_scale=0.9, bias=True)",
    "latent_attention(2, 5, qk_rope_head_dim=2, mask=cast(clamp(ids - 9, min=0), 'bool'))",
    f"x = identity()\n{HEADS}scaled_dot_product(rope(q), rope(k), k, causal=True){MERGE}",
    f"x = identity()\n{HEADS}scaled_dot_product(q, k, k, causal=True, window_size=2){MERGE}",
    "scaled_dot_product(linear(4), linear(4), linear(7), causal=True)",
    "x = identity()\nmemory = parameter(3, 12)\nscaled_dot_product(x, memory, memory)",
    "x = identity()\ncross_attention(x, parameter(5, 7), 3)",
    "pos_embed(19)",
    "sinusoidal_positions()",
    "rope(3)",
    "x = identity()\nx + parameter(19, 12)[:, :T]",
    "conv1d(7, 3, causal=True, channels_last=True)",
    "conv1d(12, 3, causal=True, dilation=3, groups=12, channels_last=True, padding_mode='replicate')",
    "conv1d(7, 2, causal=True, channels_last=True, spectral_norm=True)",
    "transpose(1, 2)\nconv1d(7, 4, causal=True)\nbatch_norm()\nconv1d(5, 1)\npermute(2, 1)",
    "deconv1d(7, 3, causal=True, dilation=2, channels_last=True)",
    "pad(0, 0, 2, -2, value=0.5)",
    "pad(1, 2)",
    "lstm(7, layers=2, dropout=0.5)",
    "gru(7)",
    "rnn(7, nonlinearity='relu')",
    "mamba2(d_state=5, heads=3, chunk_size=4)",
    "mamba2(d_state=5, heads=2, d_conv=1)",
    "gated_delta_attention(3, chunk_size=4)",
    "gated_delta_attention(3, decay_kind='head', conv_size=0)",
    "moe(5, 7, expert_kind='swiglu')",
    "swiglu(7)\ngeglu(5)\nfeed_forward(7)\nhopfield(3)\nfeature_scale()\nlayer_norm()\ndy_tanh()\nprelu(12)",
    "dropout(0.5)\ndrop_path(0.5)\nl2_norm()\nsoftmax()\nroll(1, -1)\nfourier_features(3)\nsnake()",
    "a, b = chunk(2, dim=-1)\nsum(stack(a * sigmoid(b), -a / 2, axis=2), 2)",
    "a, b = split(5, dim=-1)\nconcat(gru(b, 3), a[..., 1:], constant(a, T, 2, value=1.0), axis=-1)",
    "x = identity()\nwhere(x, x @ parameter(12, 12), repeat(parameter(1, 12), T, dim=1))",
    'x = identity()\neinsum("btd,bde->bet", x, parameter(12, 5))\ntranspose(1, 2)\nlstm(3)',
    "for _ in range(3):\n    x = identity()\n    x + attention(x, 3, causal=True)\n    gru(12)",
    "mix = shared(attention, heads=3, causal=True, rope=True)\nmix()\nmix()",
    "mix = shared(lstm, hidden=12)\ndef twice(x):\n    return mix(mix(x))\nfor _ in range(2):\n    twice()",
    "def layer(cache):\n    return cache + mamba2(pos_embed(19), d_state=3, heads=2)\n"
    "one = shared(layer)\nfor _ in range(3):\n    one()",
    "def tower(x):\n    gru(8)\n    reshape(T, 2, 4)\n    reshape(T, 8)\n    layer_norm()\ntower()",
    "assert T >= 3\ngru(5)",
]


@pytest.mark.parametrize("body", BODIES)
def test_steps_equal_the_full_pass(body):
    plain, model = build_pair(language_model(body))
    ids = random_ids(length=17)
    expected = plain(ids).detach()
    assert list(model.state_dict()) == list(plain.state_dict())
    assert torch.equal(model(ids), expected)
    torch.testing.assert_close(in_steps(model, ids, 1), expected)
    torch.testing.assert_close(in_steps(model, ids, [5, 1, 1, 3, 6, 1], capacity=17), expected)
    torch.testing.assert_close(model.step(ids, model.new_cache(), last_only=True), expected[:, -1:])
    assert torch.equal(model.generate(ids[:, :4], 5), recomputed(plain, ids[:, :4], 5))
    # A single sequence takes shortcuts of its own.
    torch.testing.assert_close(in_steps(model, ids[:1, :6], 1), expected[:1, :6])


@pytest.mark.parametrize("body", BODIES[3::7])
def test_forward_trains_traces_and_pickles_as_the_plain_model_does(body):
    plain, model = build_pair(language_model(body))
    ids = random_ids()
    model.generate(ids, 2)
    for each in (plain, model):
        torch.manual_seed(1)
        each.train()(ids).square().sum().backward()
    torch.testing.assert_close(*([weight.grad for weight in each.parameters()] for each in (plain, model)))
    expected = plain.eval()(ids)
    torch.testing.assert_close(torch.fx.symbolic_trace(model.eval())(ids), expected)
    torch.save(model, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.equal(loaded.generate(ids, 3), recomputed(plain, ids, 3))


def test_forward_exports_and_compiles_with_a_dynamic_length():
    plain, model = build_pair(language_model("transformer_block(3, causal=True, rope=True)\npos_embed(19)"))
    length = torch.export.Dim("T", max=19)
    exported = torch.export.export(model, (random_ids(),), dynamic_shapes=({1: length},)).module()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="eager")
    ids = random_ids(length=9)
    torch.testing.assert_close((exported(ids), compiled(ids)), (plain(ids),) * 2)


def test_streams_a_float_signal_with_several_outputs():
    source = (
        "input signal: [B, 3, L]\ninput speaker: [B, 4]\noutput wave\noutput level\n"
        "wave = conv1d(signal, 4, 3, causal=True) + unsqueeze(speaker, 2)\nlevel = mean(wave, 1)"
    )
    plain, model = build_pair(source)
    signal, speaker = torch.randn(2, 3, 9).double(), torch.randn(2, 4).double()
    cache = model.new_cache()
    steps = [model.step(part, speaker, cache) for part in signal.split(2, dim=2)]
    joined = {name: torch.cat([step[name] for step in steps], dim=-1) for name in steps[0]}
    torch.testing.assert_close(joined, plain(signal, speaker))
    with pytest.raises(TypeError, match="use step"):
        model.generate(signal, 3)


def test_an_encoder_runs_once_for_its_decoder():
    with open("examples/t5.net") as file:
        sizes = {"vocab": VOCAB, "width": WIDTH, "layers": 2, "heads": 2, "head_dim": 3}
        plain, model = build_pair(file.read(), params=sizes)
    source, start, runs = random_ids(length=7), random_ids(length=1), []
    keep = torch.arange(7) < torch.tensor([[7], [4]])
    for layer in (model.encoder, model.decoder.layers[1].cross.k_proj):
        layer.register_forward_hook(lambda module, *_: runs.append(module))
    generated = model.generate(start, 6, source=source, keep=keep)
    assert torch.equal(generated, recomputed(lambda ids: plain(source, keep, ids), start, 6))
    assert len(runs) == 2


def test_left_padding_is_hidden_by_a_mask_input():
    source = language_model("attention(3, causal=True, rope=True, mask=keep)")
    plain, model = build_pair(source.replace("\n", "\ninput keep: bool[B, T]\n", 1))
    ids, keep = random_ids(), torch.arange(5) >= torch.tensor([[0], [2]])
    unpadded = recomputed(lambda ids: plain(ids, torch.ones_like(ids).bool()), ids[1:, 2:], 6)
    assert torch.equal(model.generate(ids, 6, keep=keep)[1:, 2:], unpadded)


def test_a_copy_of_a_cache_continues_by_itself():
    plain, model = build_pair(language_model("attention(3, causal=True)\ngru(5)"))
    ids, cache = random_ids(length=7), model.new_cache(16)
    model.step(ids[:, :5], cache)
    branch = copy.deepcopy(cache)
    model.step(random_ids(length=2), cache)
    torch.testing.assert_close(model.step(ids[:, 5:], branch), plain(ids)[:, 5:])


def stored_elements(cache):
    return sum(history.buffer.numel() for state in cache.states.values() for history in state["past"])


@pytest.mark.parametrize(
    ("body", "most"),
    [
        ("attention(3, causal=True, kv_heads=1)", 50 * 2 * 4),
        ("attention(3, causal=True, window_size=4)", 4 * 2 * WIDTH),
        ("latent_attention(3, 5, qk_rope_head_dim=2)", 50 * 7),
    ],
)
def test_the_cache_holds_only_what_its_attention_needs(body, most):
    model = build_pair(language_model(body))[1]
    cache = model.new_cache(50)
    for token in random_ids(1, 50).split(1, dim=1):
        model.step(token, cache)
    assert 0 < stored_elements(cache) <= most


@pytest.mark.parametrize("body", ["transformer_block(3, causal=True)", "latent_attention(3, 5)", "lstm(5)"])
def test_a_token_costs_the_same_projections_at_any_length(body):
    model = build_pair(language_model(body))[1]

    def projections(length):
        cache = model.new_cache()
        model.step(random_ids(1, length), cache)
        with torch.profiler.profile(with_flops=True) as profile:
            model.step(random_ids(1, 1), cache)
        return sum(event.flops for event in profile.events() if event.name.endswith("mm"))

    assert 0 < projections(3) == projections(40)


@pytest.mark.parametrize("template", ["{}", "def whole(x):\n    {}\nwhole()"])
def test_the_head_runs_on_the_last_position_only(template):
    layers = ["gru(5)", "linear(29, name='head')", "30 * tanh()"]
    body = template.format(("\n    " if "def" in template else "\n").join(layers))
    model, lengths = build_pair(language_model(body, head=""))[1], []
    head = next(module for name, module in model.named_modules() if name.endswith("head"))
    head.register_forward_hook(lambda _, inputs, out: lengths.append(out.shape[1]))
    model.generate(random_ids(), 3)
    assert lengths == [1, 1, 1]


def test_the_plain_build_has_nothing_of_generation():
    network = netdsl.load("examples/llama.net")
    before = network.to_python()
    assert "class Cache" in network.to_python(generate=True)
    assert not any(word in before for word in ("Cache", "History", "def step", "Sampler"))
    assert network.to_python() == before
