"""`netdsl export`, and the files that it writes."""

import errno
import itertools
import logging
import sys
import zipfile

import onnx
import onnxruntime
import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

import netdsl
from netdsl.runtime.exporting import ExportError, export, exported_program, onnx_rules
from netdsl.tools.cli import main
from tests.support import build

SMALL = 'input: [B, 4]\nrelu(linear(300, name="body"))\nlinear(2, name="head")\n'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.net").write_text(SMALL)
    return tmp_path


def files(folder):
    return sorted(path.name for path in folder.iterdir())


def run_onnx(path, **inputs):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return [torch.from_numpy(y) for y in session.run(None, {name: x.numpy() for name, x in inputs.items()})]


def axes(value):
    return tuple(dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim)


@pytest.fixture
def trained(case, folder):
    """The case's model, with its program in m.net and its weights in w.safetensors."""
    model = case.build(seed=5).train()
    model(case.input())
    (folder / "m.net").write_text(case.source)
    save_file({key: value.clone() for key, value in model.state_dict().items()}, "w.safetensors")
    return model.eval()


def test_onnx_runtime_agrees_at_three_sizes(case, trained, folder, capsys):
    assert main(["export", "m.net", "--weights", "w.safetensors"]) == 0
    net, written = netdsl.loads(case.source), onnx.load("m.onnx")
    ((name, spec),) = net.inputs.items()
    for x in case.inputs():
        assert_close(run_onnx("m.onnx", **{name: x}), [trained(x)], rtol=1e-4, atol=1e-5)
    for shape in case.refused:
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            run_onnx("m.onnx", **{name: case.input(shape)})
    assert [(opset.domain, opset.version) for opset in written.opset_import] == [("", 20)]
    assert axes(written.graph.input[0]) == spec.shape
    assert axes(written.graph.output[0]) == net.outputs["out"].shape
    assert {entry.key: entry.value for entry in written.metadata_props}["netdsl.requires"] == ", ".join(
        net.requires
    )
    assert b"site-packages" not in (folder / "m.onnx").read_bytes()
    assert files(folder) == ["m.net", "m.onnx", "w.safetensors"]
    out, err = capsys.readouterr()
    assert (out.splitlines()[0], err) == ("Wrote m.onnx", "")


def test_an_archive_takes_just_the_sizes_that_meet_the_requirements(case, trained):
    assert main(["export", "m.net", "-o", "m.pt2", "--weights", "w.safetensors"]) == 0
    loaded = torch.export.load("m.pt2").module()
    for x in case.inputs():
        assert_close(loaded(x), trained(x))
    for shape in case.refused:
        with pytest.raises((AssertionError, RuntimeError), match=r"Guard failed|Expected input|assertion"):
            loaded(case.input(shape))
    with zipfile.ZipFile("m.pt2") as archive:
        assert not any(b"site-packages" in archive.read(name) for name in archive.namelist())


@pytest.mark.parametrize(
    ("source", "taken", "refused"),
    [
        ("input: [B, T, 2]\nassert x.shape[1] <= 2\nrelu()", [(1, 1, 2), (3, 2, 2)], (1, 3, 2)),
        ("input: [B, 2 * T + 1, 2]\nrelu()", [(1, 3, 2), (3, 9, 2)], (1, 4, 2)),
        ("input: [B, H, W]\nflatten()\nunsqueeze(-1)\npos_embed(40)", [(1, 1, 1), (2, 20, 2)], (1, 7, 6)),
        (
            "input: [B, 2, H, W]\nconv(3, 4, stride=4)\npermute(2, 3, 1)\nlayer_norm()\nlinear(2)",
            [(1, 2, 4, 4), (2, 2, 4, 9), (2, 2, 13, 5)],
            (1, 2, 3, 8),
        ),
        ("input: [B, 1, H, W]\npatch_embed(3, 16)", [(1, 1, 16, 16), (2, 1, 16, 48)], (1, 1, 16, 24)),
    ],
    ids=["a narrow range", "a formula", "a bound on a product", "an inner axis of one", "patches"],
)
def test_ranges_follow_the_requirements(source, taken, refused):
    model = build(source, "float32")
    exported = exported_program(model).module()
    for x in map(torch.randn, taken):
        assert_close(exported(x), model(x))
    with pytest.raises((AssertionError, RuntimeError)):
        exported(torch.randn(refused))


@pytest.mark.parametrize(
    "source",
    [
        "input a: [B, T]\ninput b: [B, T]\na + b",
        "input a: [B, 2 * T + 1]\ninput b: [B, T]\nconcat(a, b)",
        "input a: [B, S]\ninput b: [B, T]\nassert S % 3 != 1\nassert S * T <= 12\nconcat(a[:, :2], b)",
    ],
)
def test_onnx_takes_just_the_sizes_that_the_model_takes(source):
    model = build(source, "float32")
    export(model, "m.onnx")
    session, taken = onnxruntime.InferenceSession("m.onnx"), 0
    for rows, left, right in itertools.product((1, 2), range(7), range(4)):
        a, b = torch.randn(2, left), torch.randn(rows, right)
        feed = {"a": a.numpy(), "b": b.numpy()}
        try:
            wanted = model(a, b)
        except ValueError:
            with pytest.raises(Exception, match="ONNXRuntimeError"):
                session.run(None, feed)
        else:
            assert_close(torch.from_numpy(session.run(None, feed)[0]), wanted)
            taken += 1
    assert taken


@pytest.mark.parametrize(
    "body",
    [
        "coordinate_grid(H, W)",
        "flatten(x[:, :, :5]) * 2",
        "x[:, :, -5:, 1:4] * 2",
        'permute(resize(permute(reshape(parameter(64, 3), 8, 8, 3), 3, 1, 2), x, mode="bicubic"), 2, 3, 1)',
    ],
)
def test_exports_run_at_the_bounds_and_at_other_sizes(body):
    model = build(f"input x: [B, 3, H, W]\n{body}", "float32")
    export(model, "m.onnx")
    program = exported_program(model).module()
    for x in map(torch.randn, [(1, 3, 5, 4), (2, 3, 6, 7), (3, 3, 11, 9)]):
        assert_close([*run_onnx("m.onnx", x=x), program(x)], [model(x)] * 2, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "body",
    [
        "linear(mean(permute(2, 1, 3), 2)[:, ::2], 3)",
        "layer_norm(mean(permute(2, 1, 3), 2)[:, : T // 3 * 3])",
        "flatten(x[:, :, : T // 2 * 2])",
        'rearrange(x[:, :, : T // 2 * 2], "b c (t k) d -> b t (c k d)", k=2)',
        "h = deconv(conv(4, 3, stride=2, padding=1), 2, 2, stride=2)\nconv(concat(x, h[:, :, :T]), 2, 1)",
        "balancing_loss(mean(x, 3), top_k=3)",
        "max_pool(mean(x, 3), 2)",
        "max_pool(mean(x, 3), 3, stride=2, padding=1, dilation=2, ceil_mode=True)",
    ],
)
def test_no_export_is_tied_to_the_length_that_was_traced(body):
    """Whether a slice is contiguous changes with the length, and torch's 1-D max pooling would fix it."""
    model = build(f"input x: [B, 2, T, 4]\n{body}", "float32").eval()
    export(model, "m.onnx")
    program = exported_program(model).module()
    for length in range(3, 11):
        x = torch.randn(1 + length % 3, 2, length, 4)
        assert_close([*run_onnx("m.onnx", x=x), program(x)], [model(x)] * 2, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_onnx_is_valid_in_every_dtype(dtype):
    layers = "conv(4, 3)\nbatch_norm()\nmax_pool(2)\npatch_embed(4, 1)\nattention(2)\ngru(4)\nlayer_norm()"
    export(build(f"input: [B, 3, 8, 8]\n{layers}", dtype), "m.onnx")
    onnx.checker.check_model("m.onnx", full_check=True)


def test_an_operator_that_onnx_lacks_in_a_dtype_is_refused(folder):
    model = build('input: [B, 4]\nlinear(3, name="odd")', "float32")
    forward = {"forward": lambda _, x: torch.nn.functional.max_pool1d(x.long()[:, None], 2)}
    model.odd = type("Odd", (torch.nn.Module,), forward)()
    with pytest.raises(ExportError, match="valid ONNX"):
        export(model, "m.onnx")
    assert files(folder) == ["m.net"]


@pytest.mark.filterwarnings("error")
def test_recurrent_layers_take_any_length_in_onnx():
    layers = 'lstm(4, layers=2, bidirectional=True)\ngru(3, bias=False)\nrnn(5)\nrnn(2, nonlinearity="relu")'
    model = build(f"input: [B, T, 6]\n{layers}", "float32")
    export(model, "m.onnx")
    for x in (torch.randn(1, 1, 6), torch.randn(3, 9, 6)):
        assert_close(run_onnx("m.onnx", x=x), [model(x)])


def test_a_translation_that_holds_for_one_size_is_refused(folder, monkeypatch):
    """torch's own for an adaptive pooling is one."""
    monkeypatch.setattr(onnx_rules, "translations", dict)
    with pytest.raises(ExportError, match="for every size of H"):
        export(build("input: [B, 2, H, 7]\nadaptive_avg_pool(3)", "float32"), "m.onnx")


def test_a_dimension_can_be_fixed(folder):
    (folder / "m.net").write_text("input: [B, 2, H, 7]\nadaptive_avg_pool(3)")
    assert main(["export", "m.net", "--dim", "H=8"]) == 0
    x = torch.randn(5, 2, 8, 7)
    assert axes(onnx.load("m.onnx").graph.input[0]) == ("B", 2, 8, 7)
    assert_close(run_onnx("m.onnx", x=x), [torch.nn.functional.adaptive_avg_pool2d(x, 3)])


@pytest.mark.parametrize(
    "results",
    [
        [
            "argsort(x)",
            "sort(x, 2, True)[1]",
            "topk(x, 1, 1)[1]",
            "argmin(x, 3)",
            "balancing_loss(x[:, 0], 1)",
        ],
        ["cumprod(x, 2)", "cumprod(x > -0.5, -1)", "adaptive_avg_pool(x, 3)", "adaptive_max_pool(x, (2, 5))"],
        ["x // 0.1", "x % -0.1", "0.5 % (x + 2)", 'cast(x * 9, "int64") // -2', "x % H"],
    ],
    ids=["ties", "along an axis", "division"],
)
@pytest.mark.filterwarnings("error")
def test_our_own_translations(results):
    lines = [f"output y{at}" for at in range(len(results))]
    lines += [f"y{at} = {result}" for at, result in enumerate(results)]
    model = build("input x: [B, 2, H, 40]\n" + "\n".join(lines), "float32")
    export(model, "m.onnx")
    for shape in [(1, 2, 1, 40), (2, 2, 6, 40), (3, 2, 37, 40)]:
        x = torch.randint(-2, 3, shape) / 2
        assert_close(run_onnx("m.onnx", x=x), list(model(x).values()))


def test_integers_beyond_the_reach_of_doubles_are_exact():
    results = ["sum(x, 1)", "sum(x, (1, -1))", "prod(n + 2, 2)", "prod(n * 99 + 1, 1, keepdim=True)"]
    results += ["(n + 3) ** 13", "3 ** (n + 20)", "(n % 3 - 1) ** (n + 60)", "(x // 2**29) ** 2"]
    results += ["sum(x[:, 0], (0, 1))", "prod(n[:, 0, 0], 0)"]
    lines = [f"output y{at}" for at in range(len(results))]
    lines += [f"y{at} = {result}" for at, result in enumerate(results)]
    model = build("input x: int64[B, T, 14]\ninput n: int64[B, T, 14]\n" + "\n".join(lines), "float32")
    export(model, "m.onnx")
    torch.manual_seed(0)
    for shape in [(1, 1, 14), (3, 5, 14)]:
        x, n = torch.randint(-(2**59), 2**59, shape) // 8, torch.randint(14, 20, shape)
        assert_close(run_onnx("m.onnx", x=x, n=n), list(model(x, n).values()), rtol=0, atol=0)


def test_a_count_stays_a_plain_sum():
    model, keep = build("input keep: bool[B, T]\nsum(keep, 1)", "float32"), torch.rand(3, 9) < 0.5
    export(model, "m.onnx")
    kinds = {node.op_type for node in onnx.load("m.onnx").graph.node}
    assert "ReduceSum" in kinds and "CumSum" not in kinds
    assert_close(run_onnx("m.onnx", keep=keep), [keep.sum(1)])


def test_onnx_runtime_opens_a_mask_that_is_cast_only_for_its_shape():
    source = "input ids: int64[B, T]\nwhere(~unsqueeze(ids == 0, 1), 0.0, -9.0) * 2"
    model, ids = build(source, "float32"), torch.tensor([[1, 0, 2], [0, 3, 4]])
    export(model, "m.onnx")
    assert_close(run_onnx("m.onnx", ids=ids), [model(ids)])


def test_inputs_and_outputs_keep_their_names():
    source = "input a: [B, 3]\ninput b: [B, 3]\noutput total\noutput a\noutput b\ntotal = a + b\na = relu(a)"
    export(build(source, "float32"), "m.onnx")
    a, b = torch.randn(2, 4, 3)
    assert [value.name for value in onnx.load("m.onnx").graph.output] == ["total", "a_out", "b_out"]
    assert_close(run_onnx("m.onnx", a=a, b=b), [a + b, a.relu(), b])


def test_names_that_the_graph_has_already_and_one_value_as_two_outputs():
    source = "input add: [B, 3]\noutput tanh_1\noutput val_0\nh = linear(add, 3) + 1\n"
    source += "tanh_1 = tanh(h)\nval_0 = tanh(h)"
    model, x = build(source, "float32"), torch.randn(4, 3)
    export(model, "m.onnx")
    assert [value.name for value in onnx.load("m.onnx").graph.output] == ["tanh_1", "val_0"]
    assert_close(run_onnx("m.onnx", add=x), list(model(x).values()))


def test_external_data_lies_beside_the_model_and_moves_with_it(folder):
    (folder / "first").mkdir()
    model, x = build(SMALL, "float32"), torch.randn(3, 4)
    assert export(model, "first/m.onnx", external_data=True) == ["first/m.onnx", "first/m.onnx.data"]
    assert files((folder / "first").rename("second")) == ["m.onnx", "m.onnx.data"]
    assert_close(run_onnx("second/m.onnx", x=x), [model(x)])


def test_an_export_logs_nothing_about_operators_that_it_does_not_use(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("torch.onnx"), "handlers", [caplog.handler])
    assert export(build(SMALL, "float32"), "m.onnx") == ["m.onnx"]
    assert "torchvision" not in caplog.text


def test_a_training_model_is_exported_for_inference_and_left_as_it_was():
    model, x = build(SMALL + "dropout(0.5)", "float32").double().train(), torch.randn(9, 4).double()
    model.head.eval()
    exported = exported_program(model).module()
    assert (model.training, model.body.training, model.head.training) == (True, True, False)
    assert_close(exported(x), model.eval()(x))


def test_a_checkpoint_must_fit_but_for_what_is_skipped(folder, capsys):
    weights = build(SMALL.replace("linear(2", "linear(7"), "float32").state_dict()
    save_file(weights, "w.safetensors")
    command = ["export", "m.net", "-o", "m.pt2", "--weights", "w.safetensors"]
    assert main(command) == 1
    assert "E_WEIGHTS" in capsys.readouterr().err
    assert not (folder / "m.pt2").exists()
    assert main([*command, "--skip", "head"]) == 0
    written = torch.export.load("m.pt2").state_dict
    assert_close(written["body.weight"], weights["body.weight"])
    assert written["head.weight"].shape == (2, 300)


def test_random_weights_are_announced(capsys):
    assert main(["export", "m.net", "-o", "m.pt2", "--quiet"]) == 0
    assert capsys.readouterr() == ("", "warning: the weights are random; --weights loads some\n")


def test_a_failed_write_leaves_the_old_file(folder, monkeypatch, capsys):
    def fill_the_disk(program, file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(torch.export, "save", fill_the_disk)
    (folder / "m.pt2").write_text("old")
    assert main(["export", "m.net", "-o", "m.pt2"]) == 2
    assert "No space left" in capsys.readouterr().err
    assert (files(folder), (folder / "m.pt2").read_text()) == (["m.net", "m.pt2"], "old")


@pytest.mark.parametrize(
    ("forward", "path", "reason"),
    [
        (lambda _, x: x if x.sum() > 0 else -x, "m.pt2", "with torch.export: .*data-dependent"),
        (lambda _, x: x if x.shape[0] % 7 else -x, "m.pt2", "for every size: .*--dim"),
        (
            lambda _, x: torch.special.airy_ai(x),
            "m.onnx",
            "to ONNX: ONNX has nothing for aten.special_airy_ai",
        ),
    ],
    ids=["reads its data", "branches on a size", "has no ONNX operator"],
)
def test_a_layer_that_cannot_be_exported_is_named(forward, path, reason, folder):
    model = build('input: [B, 4]\nlinear(3, name="odd")\nrelu()', "float32")
    model.odd = type("Odd", (torch.nn.Module,), {"forward": forward})()
    with pytest.raises(ExportError, match=f"^cannot export (the layer `odd`|the model) {reason}") as caught:
        export(model, path)
    assert "`odd`" in str(caught.value) or "every size" in reason
    assert files(folder) == ["m.net"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("m.net -o m.pt", "m.pt must end in .onnx or .pt2"),
        ("m.net -o nowhere/m.onnx", "there is no folder nowhere"),
        ("m.net -o m.pt2 --external-data", "only ONNX"),
        ("m.net --skip head", "needs --weights"),
        ("m.net --weights ./absent.safetensors", "absent.safetensors"),
        ("m.net --input-shape B,2000000000", "GB of memory"),
        ("-", "name the file to write"),
    ],
)
def test_wrong_usage_is_explained(words, message, folder, capsys):
    assert main(["export", *words.split()]) == 2
    assert message in capsys.readouterr().err
    assert files(folder) == ["m.net"]


@pytest.mark.parametrize("package", ["onnxscript", "torch"])
def test_a_missing_package_names_the_extra(package, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, package, None)
    assert main(["export", "m.net"]) == 2
    assert 'pip install ".[onnx]"' in capsys.readouterr().err
