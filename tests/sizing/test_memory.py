"""The estimates of memory, against what the built modules really allocate."""

import pytest
import torch

import netdsl
from netdsl.tools.sizing import profile
from tests.sizing.cases import EXAMPLES, SMALL, small
from tests.sizing.measuring import build, peak_activations, random_inputs, saved_activations, training_memory

SEQUENCE = "input: [2, 96, 64]\nlinear(64)\n"
IMAGE = "input: [2, 8, 16, 16]\nconv(16, 1)\n"
LAYERS = [
    *(
        f"input x: [4, 32, 16]\ninput y: [4, 32, 200]\n{loss}(log_softmax(linear(x)), y)"
        for loss in ("cross_entropy", "mse_loss", "l1_loss", "kl_div")
    ),
    *(
        SEQUENCE + line
        for line in (
            "attention(4, dropout=0.1)",
            'attention(4, rope=True, qk_norm="rms_norm")',
            'attention(4, qk_norm="l2_norm", kv_heads=2)',
            "attention(4, window_size=8, causal=True)",
            "attention(4, window_size=8)",
            "attention(4, window_size=64, causal=True)",
            "attention(4, alibi=True)",
            "attention(4, alibi=True, causal=True)",
            "attention(4, logit_softcap=5)",
            "latent_attention(4, 16)",
            "latent_attention(4, 16, qk_rope_head_dim=8, q_lora_rank=32)",
            "h = identity()\na, b = joint_attention(h, h, 4)\na + b",
            "h = identity()\nscaled_dot_product(h, h, h)",
            "rope(4)",
            "softsign()\ntanhshrink()\nlogsigmoid()\nselu()\ncelu()",
            "sinh()\nexp2()\natan2(cumprod(1), cosh())\nlayer_norm(axes=2)",
            "feed_forward(256, dropout=0.1)",
            'feed_forward(256, activation="relu", dropout=0.1)',
            'feed_forward(256, activation="quick_gelu")',
            "feed_forward(16)",
            "reglu(256)",
            "moe(8, 32, 4)",
            "hopfield(100, steps=3)",
            "lstm(64, layers=3)",
            "gru(128, layers=2, bidirectional=True)",
            "rnn(64)",
            "mamba2(d_state=16, chunk_size=32)",
            "gated_delta_attention(4, chunk_size=32)",
            'gated_delta_attention(4, decay_kind="head")',
            "l2_norm()\ndy_tanh()\nsnake()\nquick_gelu()\nfourier_features(32)",
            "elu()\nleaky_relu()\nsoftplus()\nmish()\nprelu()\nlog_softmax()\nclamp(0, 1)",
            "dropout(0.1)\ndrop_path(0.1)",
            "conv1d(64, 3, causal=True, channels_last=True)",
            "transformer_block(4, layer_scale=True)",
            "linear(256, trainable=False)\nlinear(64, trainable=False)",
            "detach()\ngelu()\ntanh()\nlinear(8)",
        )
    ),
    *(
        IMAGE + line
        for line in (
            "grn()\ngroup_norm(4)\ninstance_norm()",
            "upsample()\navg_pool(2)\nadaptive_avg_pool(4)",
            "local_response_norm(5)",
            "dropout(channels=True)\nadaptive_max_pool(8)",
            "resblock(32, stride=2)\nsqueeze_excite()",
            'conv(16, 4, padding="same")',
        )
    ),
]


def assert_activations_near(network):
    costs, inputs, model = profile(network).total, random_inputs(network), build(network)
    assert costs.peak_activation_bytes == pytest.approx(peak_activations(model, inputs), rel=0.1)
    assert costs.saved_activation_bytes == pytest.approx(saved_activations(model, inputs), rel=0.1)


def test_every_example_has_a_small_size():
    assert {path.stem for path in EXAMPLES.glob("*.net")} <= SMALL.keys()


@pytest.mark.parametrize("name", SMALL)
def test_examples_are_within_a_tenth_of_measurement(name):
    network = small(name)
    assert_activations_near(network)
    measured = training_memory(build(network), random_inputs(network))
    assert profile(network).total.training_bytes == pytest.approx(measured, rel=0.1)


@pytest.mark.parametrize("name", ["llama", "gpt2", "resnet18", "t5"])
def test_half_precision_is_within_a_tenth_of_measurement(name):
    assert_activations_near(small(name, dtype="bfloat16"))


@pytest.mark.parametrize("source", LAYERS, ids=lambda source: source.split("\n", 2)[2])
def test_layers_outside_the_examples_are_within_a_tenth_of_measurement(source):
    assert_activations_near(netdsl.loads(source))


@pytest.mark.parametrize("length", [20, 71, 72, 300])
def test_the_formula_for_a_window_holds_on_either_side_of_it(length):
    source = "input: [B, T, 64]\nlinear(64)\nattention(4, window_size=36, causal=True)\n"
    source += "attention(4, window_size=4096, causal=True)"
    dims, costs = {"B": 2, "T": length}, profile(netdsl.loads(source)).total
    network = netdsl.loads(source, dims=dims)
    measured = saved_activations(build(network), random_inputs(network))
    assert eval(costs.saved_activation_bytes, dict(dims)) == pytest.approx(measured, rel=0.1)
    assert eval(costs.kv_cache_bytes, dict(dims)) == 2 * 2 * 64 * 4 * (min(length, 36) + length)


def test_a_frozen_trunk_saves_no_activations_and_needs_no_optimizer_state():
    network = netdsl.loads("input: [4, 32]\nlinear(64, trainable=False)\ngelu()\nlinear(2, bias=False)")
    costs = profile(network).total
    assert costs.saved_activation_bytes == saved_activations(build(network), random_inputs(network))
    assert (costs.gradient_bytes, costs.optimizer_bytes) == (4 * 64 * 2, 2 * 4 * 64 * 2)


@pytest.mark.parametrize("name", ["gpt2", "resnet18", "siamese"])
def test_weight_bytes_are_those_of_the_module(name):
    network = small(name, dtype="float16")
    model = network.build(device="meta")
    stored = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    assert profile(network).total.weight_bytes == stored


def test_the_kv_cache_is_as_large_as_that_of_transformers():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = transformers.LlamaModel(transformers.LlamaConfig(vocab_size=9, intermediate_size=8, **sizes))
    cache = model(torch.zeros(2, 48, dtype=torch.int64), use_cache=True).past_key_values
    held = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    assert profile(small("llama")).total.kv_cache_bytes == held


@pytest.mark.parametrize(
    ("layer", "elements"),
    [
        ("attention(4)", 0),
        ("attention(4, causal=True, window_size=8)", 2 * 8 * 64),
        ("latent_attention(4, 16, qk_rope_head_dim=8)", 96 * (16 + 8)),
        ("lstm(32, layers=3)", 2 * 3 * 32),
        ("gru(32, bidirectional=True)", 0),
        ("pad(0, 0, 3, -3)", 3 * 64),
        ("deconv1d(8, 5, causal=True, channels_last=True)", 4 * 64),
        ("mamba2(d_state=16)", 128 * 16 + 3 * (128 + 2 * 16)),
        ("f = shared(attention, heads=4, causal=True)\nf()\nf()", 2 * 2 * 96 * 64),
    ],
)
def test_only_what_generation_keeps_is_cached(layer, elements):
    assert profile(netdsl.loads(SEQUENCE + layer)).total.kv_cache_bytes == 4 * 2 * elements
