"""`freeze` on ONNX Runtime and OpenVINO, against the plain build. Each export takes a second or two."""

import copy
import multiprocessing
import os
import pickle
import platform
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import netdsl
from netdsl.runtime.engines import loading, runner, sessions

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
IMAGES = """
input: [B, 3, H, W]
h = relu(batch_norm(conv(8, 3, padding=1)))
max_pool(2)
deconv(8, 2, stride=2) + h
relu(log(conv(4, 1) + 9))
"""
TEXT = """
input ids: int64[B, T]
input keep: bool[B, T] = None
output states
output mean
embedding(ids, 50, 16)
pos_embed(700)
states = transformer_block(2, mask=keep, window_size=4)
mean = mean(states, 1)
"""
TINY = "input: [B, 4]\nlinear(4)\nrelu()"
both = pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])


@cache
def pair(source, engine=None):
    torch.manual_seed(0)
    model = netdsl.loads(source).build().eval().requires_grad_(False)
    return model, netdsl.freeze(model, engine=engine)


class Layers(TorchFunctionMode):
    """Counts the products that torch runs."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += func.__name__ in ("linear", "conv2d")
        return func(*args, **kwargs or {})


def on_the_engine(frozen, *args, **keywords):
    frozen(*args, **keywords)
    with Layers() as layers:
        result = frozen(*args, **keywords)
    assert layers.count == 0
    return result


@both
def test_every_valid_size_and_layout_runs_on_the_engine(engine):
    model, frozen = pair(IMAGES, engine)
    assert frozen.engine == engine and str(frozen).endswith(f"Runs on {loading.TITLES[engine]}")
    inputs = [torch.randn(shape) for shape in [(2, 3, 8, 6), (1, 3, 2, 2), (3, 3, 4, 30), (1, 3, 18, 2)]]
    inputs += [inputs[0].mT, inputs[0][:1].expand(2, -1, -1, -1), inputs[2].clone().requires_grad_()]
    inputs.append(inputs[0].contiguous(memory_format=torch.channels_last))
    given = copy.deepcopy(inputs)
    results = [on_the_engine(frozen, x) for x in inputs]
    for x, result in zip(inputs, results, strict=True):
        torch.testing.assert_close(result, model(x), **CLOSE)
        assert torch.equal(frozen(x=x), result) and result.is_contiguous() and not result.requires_grad
    torch.testing.assert_close(inputs, given, atol=0, rtol=0)
    assert frozen(torch.randn(0, 3, 2, 2)).shape == (0, 4, 2, 2)


@both
def test_wrong_inputs_get_the_errors_of_the_plain_build(engine):
    ids = torch.ones(2, 5, dtype=torch.int64)
    wrong = {
        IMAGES: [torch.randn(1, 3, 3, 4), torch.randn(1, 4, 2, 2), torch.randn(3, 2, 2), "text"],
        TEXT: [ids * 50, -ids, ids * 2**32, ids.float(), ids.repeat(1, 141), ids[:, :0]],
    }
    wrong[IMAGES].append(torch.randn(1, 3, 2, 2).double())
    for source, inputs in wrong.items():
        model, frozen = pair(source, engine)
        for x in inputs:
            with pytest.raises((ValueError, IndexError, RuntimeError, AttributeError)) as expected:
                model(x)
            with pytest.raises(expected.type) as found:
                frozen(x)
            assert str(found.value) == str(expected.value)


LOOKUPS = """
input x: [B, T, 4]
input rows: int64[B]
input columns: int64[B, T, 1]
input places: int64[B, T, 4]
input sums: int64[B]
input classes: int64[B, T]
h = linear(x, 4)
h = scatter_add(h, -1, places, h) + gather(h, 2, columns) + cast(one_hot(classes, 4))
index_add(h, 0, sums, h)[arange(B), rows]
"""


@both
def test_an_index_out_of_range_is_refused_and_harms_no_memory(engine):
    (model, frozen), x = pair(LOOKUPS, engine), torch.randn(2, 3, 4)
    indices = [torch.randint(2, shape) for shape in [(2,), (2, 3, 1), (2, 3, 4), (2,), (2, 3)]]
    for at in range(len(indices)):
        for wrong in (4, 2**21, -100):
            with pytest.raises((IndexError, RuntimeError)):
                frozen(x, *indices[:at], torch.full_like(indices[at], wrong), *indices[at + 1 :])
        torch.testing.assert_close(on_the_engine(frozen, x, *indices), model(x, *indices))


@pytest.mark.parametrize(
    ("source", "x"),
    [
        ('input: [B, T]\ncast(x * 1000, "int64")', torch.tensor([[1e7, -3e8]])),
        ("input: int64[B, T]\ncumsum(x, 1)", torch.full((1, 999), 2**22 - 1)),
    ],
)
def test_integers_stay_exact_as_they_grow(source, x):
    model, frozen = pair(source, "openvino")
    assert torch.equal(frozen(x), model(x))


@pytest.mark.parametrize(
    ("expression", "x", "engine"),
    [
        ("where(x > 99, 2**40, x)", [[100, 1]], "openvino"),
        ("sum(x, 1)", [[2**60, 1]], "onnxruntime"),
        ("x[:, :1] // (x[:, 1:] - 100)", [[-(2**63), 99]], "onnxruntime"),
        ("argsort(x, 1)", [[0] * 40], "openvino"),
        ("cast(x) % 0.1", [[1, 2, 3]], "openvino"),
    ],
)
def test_what_an_engine_gets_wrong_is_left_to_torch(expression, x, engine):
    model, frozen = pair(f"input x: int64[B, {len(x[0])}]\n{expression}", engine)
    assert torch.equal(frozen(torch.tensor(x)), model(torch.tensor(x)))


@both
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 1e4, -1e4])
def test_nan_stays_nan(engine, value):
    """The last two are finite, and make the logarithm's argument negative."""
    (model, frozen), x = pair(IMAGES, engine), torch.randn(2, 3, 8, 6)
    x[0, :, 4:6, 2:4] = value
    assert model(x)[0].isnan().any()
    torch.testing.assert_close(frozen(x), model(x), equal_nan=True, **CLOSE)


@both
def test_a_softmax_of_nothing_stays_nan(engine):
    source = 'input x: [B, 4]\ninput keep: bool[B, 4]\nrelu(softmax(where(keep, linear(x, 4), "-inf")))'
    model, frozen = pair(source, engine)
    x, keep = torch.randn(2, 4), torch.tensor([[True, False, True, True]] * 2)
    torch.testing.assert_close(on_the_engine(frozen, x, keep), model(x, keep))
    keep[1] = False
    assert frozen(x, keep)[1].isnan().all()


@both
def test_results_of_int32_inputs_have_the_dtypes_of_the_plain_build(engine):
    head = "input ids: int64[B, T]\noutput later\noutput best\n"
    model, frozen = pair(head + "later = ids + 1\nbest = argmax(embedding(ids, 50, 4), -1)", engine)
    ids = torch.randint(50, (2, 3))
    for x in ids.int(), ids:
        torch.testing.assert_close(on_the_engine(frozen, x), model(x))


@both
def test_optional_inputs_named_outputs_and_int32(engine):
    model, frozen = pair(TEXT, engine)
    ids, keep = torch.randint(50, (3, 9)), torch.rand(3, 9) < 0.6
    keep[1] = False
    for args, keywords in [
        ((ids,), {}),
        ((ids.int(), None), {}),
        ((ids, keep), {}),
        ((ids,), {"keep": keep}),
    ]:
        torch.testing.assert_close(
            on_the_engine(frozen, *args, **keywords), model(*args, **keywords), **CLOSE
        )
    assert f"With keep, runs on {loading.TITLES[engine]}" in str(frozen)


def test_a_long_sequence_keeps_the_linear_memory_of_its_window():
    (model, frozen), ids = pair(TEXT, "onnxruntime"), torch.randint(50, (1, 600))
    with Layers() as layers:
        result = frozen(ids)
    assert layers.count
    torch.testing.assert_close(result, model(ids), **CLOSE)


@both
def test_many_threads_and_sizes(engine, monkeypatch):
    monkeypatch.setattr(runner, "_MOST_PLANS", 8)
    model, frozen = pair(IMAGES, engine)
    inputs = [torch.randn(1 + at % 3, 3, 2 + at // 3 * 2, 4) for at in range(30)]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(frozen, inputs * 3))
    torch.testing.assert_close(results[:30], list(map(model, inputs)), **CLOSE)
    torch.testing.assert_close(results[:30], results[60:], atol=0, rtol=0)
    assert len(frozen._runners[()].fixed) <= 2 and len(frozen._runners[()].plans) <= 8 + 6


@both
@pytest.mark.parametrize(
    "expression",
    [
        "embedding(arange(B) * 100003 % 1009, 1009, 1)[:, 0]",
        "cumsum(arange(B), 0)",
        "sum(arange(B) ** 3, 0)",
        "relu(sqrt(100 - cast(arange(B), 'float32')))",
    ],
)
def test_what_is_computed_from_sizes_stays_right_as_they_grow(expression, engine):
    model, frozen = pair(f"input x: [B]\noutput same\noutput y\nsame = relu(x)\ny = {expression}", engine)
    assert frozen.engine == engine
    for size in (2, 3, 4, 600, 70_001):
        x = torch.ones(size)
        torch.testing.assert_close(frozen(x), model(x), equal_nan=True)


@pytest.mark.parametrize(
    "expression",
    [
        "floor(cast(arange(B), 'float32') / 41)",
        "cast(cast(arange(B), 'float32') / B * 4, 'int64')",
        "x / 41 >= 1",
        "(100 - arange(B)) % 100000007",
        "cumprod(arange(B) % 3 + 1, 0)",
        "argsort(where(arange(B) > 100, arange(B) % 3, arange(B)))",
    ],
)
def test_what_openvino_would_round_is_kept_from_it(expression):
    model, frozen = pair(f"input x: [B]\noutput same\noutput y\nsame = relu(x)\ny = {expression}", "openvino")
    for size in (2, 3, 164):
        x = torch.arange(size).float()
        assert torch.equal(frozen(x)["y"], model(x)["y"])


@both
@pytest.mark.parametrize(
    "expression",
    [
        "softmax(x + log(tril(ones(T, T))), -1)",
        "x * tril(exp(cast(arange(T)[None] - arange(T)[:, None], 'float32')))",
        "x[:, arange(T) - 1]",
        "x / (T * T * 1000)",
    ],
)
def test_masks_subscripts_and_counts_from_sizes_stay_on_the_engine(expression, engine):
    model, frozen = pair(f"input x: [T, T]\n{expression}", engine)
    for size in (2, 5, 200):
        x = torch.randn(size, size)
        torch.testing.assert_close(frozen._runners[()]([x]), model(x))


@both
def test_a_position_past_its_table_is_refused(engine):
    _, frozen = pair("input x: [B, 2]\nx + embedding(cumsum(arange(B), 0), 20, 2)", engine)
    with pytest.raises(IndexError):
        frozen(torch.ones(11, 2))


@pytest.mark.parametrize("blank", [0.0, torch.nan])
def test_a_blank_first_call_does_not_pass_a_wrong_program(blank, monkeypatch):
    def negating(self, inputs, outputs):
        return lambda arrays: self.any_size([-arrays[0]])

    monkeypatch.setattr(sessions.OnnxRuntime, "compiled_for", negating)
    model, x = netdsl.loads(TINY).build(), torch.randn(7, 4)
    frozen = netdsl.freeze(model)
    frozen(torch.full_like(x, blank))
    torch.testing.assert_close(on_the_engine(frozen, x), model(x))


@pytest.mark.parametrize(
    "source",
    [
        "input x: [B, T]\nre, im = rfft(x)\nconcat(re, im)",
        "input val_0: [B, T]\nlog(exp(val_0) + 1)",
    ],
)
def test_the_alarm_fits_a_free_transform_and_any_name(source):
    model, frozen = pair(source)
    x = torch.randn(2, 10)
    torch.testing.assert_close(on_the_engine(frozen, x), model(x), atol=1e-4, rtol=1e-4)


def test_large_calls_of_a_small_model_go_to_openvino():
    model, frozen = pair("input: [B, 256]\nlinear(256)\nrelu()\nlinear(256)")
    for rows, engines in ((511, "ONNX Runtime"), (512, "ONNX Runtime, and large calls on OpenVINO")):
        x = torch.randn(rows, 256)
        torch.testing.assert_close(frozen._runners[()]([x]), model(x), **CLOSE)
        assert str(frozen).endswith(f"Runs on {engines}")
    assert frozen(torch.full((600, 256), torch.nan)).isnan().all()


def test_the_memory_of_a_large_result_is_used_again_only_once_it_is_dropped():
    model, frozen = pair("input: [B, 4]\nlinear(1024)", "openvino")
    first, second, third = torch.randn(3, 1024, 4)
    row = frozen(first)[5].numpy()
    address = (dropped := frozen(second)).data_ptr()
    del dropped
    results = frozen(third), frozen(second)
    assert results[0].data_ptr() == address
    torch.testing.assert_close(results, (model(third), model(second)), **CLOSE)
    torch.testing.assert_close(torch.from_numpy(row), model(first)[5], **CLOSE)


def test_the_engine_follows_pickles_weights_dtypes_hooks_and_tracers():
    (model, frozen), x = pair(TINY), torch.randn(3, 4)
    loaded = pickle.loads(pickle.dumps(frozen))
    with ThreadPoolExecutor(3) as pool:
        assert all(torch.equal(each, frozen(x)) for each in pool.map(loaded, [x] * 3))
    assert loaded.engine == frozen.engine == "onnxruntime"
    other = netdsl.loads(TINY).build()
    loaded.load_state_dict(netdsl.freeze(other, engine="torch").state_dict())
    torch.testing.assert_close(on_the_engine(loaded, x), other(x))
    torch.testing.assert_close(loaded.double()(x.double()).float(), other(x))
    assert str(loaded).endswith("Runs on torch: the model is in float64")
    with torch.autocast("cpu"):
        assert frozen(x).dtype is torch.bfloat16
    torch.testing.assert_close(torch.vmap(frozen)(x[None])[0], model(x))
    with next(m for m in frozen.modules() if type(m) is nn.Linear).register_forward_hook(lambda *_: x):
        assert torch.equal(frozen(x), x.relu()) and frozen.engine == "torch"
    assert frozen.engine == "onnxruntime"


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_forked_process_does_not_wait_for_threads_that_it_lacks():
    (model, frozen), x = pair(IMAGES, "openvino"), torch.randn(1, 3, 2, 2)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(frozen.engine != "torch" or not frozen(x).allclose(model(x), atol=1e-4))
    )
    child.start()
    child.join()
    assert child.exitcode == 0


@pytest.mark.parametrize(
    ("body", "engine"), [("linear(1024)", "openvino"), ("linear(1024)\ngru(4)", "onnxruntime")]
)
def test_the_rule(body, engine):
    model, frozen = pair(f"input: [B, T, 1024]\n{body}")
    x = torch.randn(2, 3, 1024)
    assert frozen.engine == engine
    # bfloat16, which OpenVINO prefers where it can, would be off by 1e-2.
    torch.testing.assert_close(on_the_engine(frozen, x), model(x), atol=2e-5, rtol=0)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs AVX2")
def test_a_norm_of_any_width_survives_with_avx2():
    script = """
import torch, netdsl
model, x = netdsl.loads("input: [B, T, 12]\\nlayer_norm()").build(), torch.randn(2, 3, 12)
torch.testing.assert_close(netdsl.freeze(model, engine="openvino")(x), model(x))
"""
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}, check=True
    )


class Own(nn.ReLU):
    pass


def test_the_printed_model_says_why_torch_runs(monkeypatch):
    def reason(model, **options):
        frozen = netdsl.freeze(model, **options)
        assert frozen.engine == "torch"
        return str(frozen).rpartition("Runs on torch: ")[2]

    network = netdsl.loads(TINY)
    hooked, replaced, infinite = network.build(), network.build(), network.build().requires_grad_(False)
    hooked.n0.register_forward_hook(lambda *_: None)
    replaced.n0, infinite.n0.bias[0] = Own(), torch.nan
    assert reason(hooked) == "`n0` has a hook"
    assert reason(replaced) == "`n0` is a layer of your own"
    assert "NaN" in reason(infinite, engine="onnxruntime")
    assert "random" in reason(netdsl.loads("input: [B, 4]\nsample_normal(x, x, in_eval=True)").build())
    squares = netdsl.loads("input: int64[B, 4]\nx * x").build()
    assert reason(squares, engine="openvino") == "OpenVINO has no exact Mul for integers"
    monkeypatch.setattr(sessions.OnnxRuntime, "runner", lambda _, shapes: lambda arrays: [arrays[0], 0.0])
    assert reason(network.build(), engine="onnxruntime").startswith("the results of ONNX Runtime were off")
    monkeypatch.setattr(loading, "find_spec", lambda name: None)
    assert 'pip install ".[engines]"' in reason(network.build())
    with pytest.raises(ImportError, match=r"OpenVINO.*\[engines\]"):
        netdsl.freeze(network.build(), engine="openvino")
    with pytest.raises(ValueError, match="onnxruntime"):
        netdsl.freeze(network.build(), engine="tensorrt")


# ONNX Runtime reports from native code, which no mock in Python would stop. So the process has the kernel end
# it at its first attempt to make an internet socket, and refuse it any other socket.
WITHOUT_SOCKETS = """
import ctypes, struct
LOAD, IF_EQUAL, RETURN = 0x20, 0x15, 0x06
SOCKET, INET, INET6, KILL, REFUSE, ALLOW = 41, 2, 10, 0x80000000, 0x0005000D, 0x7FFF0000
rules = [
    (LOAD, 0, 0, 0), (IF_EQUAL, 0, 5, SOCKET), (LOAD, 0, 0, 16), (IF_EQUAL, 2, 0, INET),
    (IF_EQUAL, 1, 0, INET6), (RETURN, 0, 0, REFUSE), (RETURN, 0, 0, KILL), (RETURN, 0, 0, ALLOW),
]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
prctl, word = ctypes.CDLL(None).prctl, ctypes.c_ulong
assert prctl(38, word(1), word(0), word(0), word(0)) == 0
assert prctl(22, word(2), struct.pack("HP", len(rules), ctypes.addressof(code))) == 0
"""
FREEZING = f"""
import os, torch, netdsl
for engine in ("openvino", "onnxruntime"):
    frozen = netdsl.freeze(netdsl.loads({TINY!r}).build(), engine=engine)
    frozen(torch.randn(2, 4))
    assert frozen.engine == engine
assert not any("TELEMETRY" in name for name in os.environ)
"""


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs seccomp")
def test_nothing_is_sent_or_stored_for_a_user_who_has_not_opted_out(tmp_path):
    def status(script):
        # Without `CI` and the like, in which the engines keep quiet anyway.
        fresh = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
        command = [sys.executable, "-c", WITHOUT_SOCKETS + script]
        return subprocess.run(command, env=fresh | {"HOME": str(tmp_path), "USER": "user"}).returncode

    assert status("import socket; socket.socket()") == -signal.SIGSYS
    assert status(FREEZING) == 0
    # An engine that reports writes an id for the machine first.
    assert {path.name for path in (*tmp_path.glob("*"), *tmp_path.glob("*/*"))} <= {".cache", "netdsl"}
