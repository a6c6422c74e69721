"""`config: {...}`, `--config`, and the shipped files."""

import json

import pytest
import torch
from safetensors.torch import save_file

import netdsl
from netdsl.checkpoints.config_writing import config_of
from netdsl.runtime.origin import network_of
from netdsl.tools.cli import main
from tests.support import diagnostics

PROGRAM = """
param width = 8
param classes = 10
param eps = 1e-5
param norm = "layer"
input: [B, 4]

linear(width, name="body")
{"layer": layer_norm, "rms": rms_norm}[norm](eps=eps, name="norm")
linear(classes, name="head")

config: {
    "model_type": "toy", "gated": False, "hidden_size": width, "inner.size": 2 * width, "num_labels": classes,
    "norm_eps": default(eps, 0.5), "norm_type": choice(norm, {("ln", "layer_norm"): "layer", "rms": "rms"}),
}
"""
CONFIG = {"model_type": "toy", "hidden_size": 6, "id2label": {"0": "a", "1": "b", "2": "c"}, "norm_eps": 0.25}
PARAMS = {"width": 6, "classes": 3, "eps": 0.25, "norm": "layer"}


@pytest.fixture
def folder(tmp_path):
    save_file(netdsl.loads(PROGRAM, params=PARAMS).build().state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG), encoding="utf-8-sig")
    (tmp_path / "toy.net").write_text(PROGRAM)
    return tmp_path


def test_a_config_sets_the_params_that_the_caller_leaves(folder):
    for config in (CONFIG, folder, folder / "config.json", str(folder / "model.safetensors")):
        assert netdsl.loads(PROGRAM, config=config).params == PARAMS
    network = netdsl.loads(PROGRAM, config={"norm_type": "rms", "hidden_size": 6}, params={"width": 2})
    assert network.params == {"width": 2, "classes": 10, "eps": 0.5, "norm": "rms"}


def test_the_config_is_written_back_and_keeps_what_is_not_the_network_s():
    base = CONFIG | {"norm_type": "layer_norm", "dropout": 0.1}
    same = config_of(netdsl.loads(PROGRAM, config=base).graph, base)
    assert same == base | {"gated": False, "inner": {"size": 12}}
    changed = config_of(netdsl.loads(PROGRAM, config=base, params={"norm": "rms", "classes": 1}).graph, base)
    assert (changed["norm_type"], changed["id2label"], changed["dropout"]) == ("rms", {"0": "LABEL_0"}, 0.1)
    with pytest.raises(ValueError, match="no `config` declaration"):
        config_of(netdsl.loads("input: [B, 4]; relu()").graph)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"gated": True}, '"gated": true'),
        ({"inner": {"size": 5}}, "it computes 12"),
        ({"norm_type": "batch"}, 'it computes "ln", "layer_norm" and "rms"'),
        ({"model_type": "llama", "gated": True}, '"model_type": "llama"'),
        ({"hidden_size": "wide"}, "with the params that the config sets"),
    ],
)
def test_what_the_program_cannot_honour_is_one_error(changes, words):
    with pytest.raises(netdsl.CheckError) as caught:
        netdsl.loads(PROGRAM, config=CONFIG | changes)
    assert len(caught.value.diagnostics) == 1
    assert words in str(caught.value)


@pytest.mark.parametrize("junk", [None, "x", -1, 1e999, 10**400, [], [[]], {}, {"a": {}}, True])
def test_no_value_gives_a_traceback(junk):
    rope = {"rope_type": "yarn", "factor": 2.0, "rope_theta": 10.0}
    good = {"num_hidden_layers": 1, "architectures": ["Qwen2ForCausalLM"], "rope_parameters": rope}
    more = ("model_type", "layer_types", "num_attention_heads", "rope_scaling", "hidden_act")
    configs = [good | {key: junk} for key in (*good, *more)]
    for config in configs + [good | {"rope_parameters": rope | {key: junk}} for key in rope]:
        try:
            assert netdsl.load("netdsl:qwen2.net", config=config).parameter_count
        except netdsl.CheckError as error:
            assert "the config" in str(error)


@pytest.mark.parametrize(
    ("declaration", "code"),
    [
        ("config: 3", "E_ARGUMENT"),
        ("config: {width: 3}", "E_ARGUMENT"),
        ('config: {"a": widht}', "E_NAME"),
        ('config: {"a": width, "a": 3}', "E_NAME"),
        ('config: {"a": x}', "E_ARGUMENT"),
        ('config: {"a": relu(x)}', "E_ARGUMENT"),
        ('config: {"a": default(width)}', "E_ARGUMENT"),
        ('config: {"a": default(other, 1)}', "E_NAME"),
        ('config: {"a": default(width, width)}', "E_ARGUMENT"),
        ('config: {"a": choice(width, 3)}', "E_ARGUMENT"),
        ("config named: {}", "E_SYNTAX"),
        ("config: {}\nconfig: {}", "E_NAME"),
        ("if True:\n    config: {}", "E_SYNTAX"),
    ],
)
@pytest.mark.parametrize("config", [None, {"a": 2}])
def test_a_malformed_declaration(declaration, code, config):
    source = f"param width = 8\ninput: [B, 4]\nlinear(width)\n{declaration}"
    assert diagnostics(source, config=config)[0].code == code


def test_config_stays_a_name_for_variables():
    assert netdsl.loads('config = {"n": 3}\ninput: [B, 4]\nlinear(config["n"])').parameter_count == 15


def test_weights_bring_their_config(folder):
    def params(net, **options):
        return network_of(net.build(weights=folder, **options)).params

    net = netdsl.loads(PROGRAM)
    assert params(net) == PARAMS
    assert net.params["width"] == 8
    assert params(net, skip=["head"]) == PARAMS | {"classes": 10}
    assert params(net, resize=["head"]) == PARAMS | {"classes": 10}
    assert params(net, may_differ=["eps"]) == PARAMS | {"eps": 1e-5}
    with pytest.raises(netdsl.CheckError, match=r"--set eps=0\.25"):
        params(netdsl.loads(PROGRAM, params={"eps": 0.1}))
    (folder / "config.json").write_text(json.dumps(CONFIG | {"gated": True}))
    with pytest.raises(netdsl.CheckError, match=r'may_differ=\["gated"\]'):
        params(net)
    assert params(net, may_differ=["gated"]) == PARAMS
    (folder / "config.json").write_text(json.dumps({"model_type": "other", "hidden_size": 99}))
    assert params(netdsl.loads(PROGRAM, params={"width": 6, "classes": 3}))["width"] == 6


def test_a_module_of_transformers_brings_its_config():
    from tests.checkpoints.families import LLAMA

    theirs = LLAMA.random_oracle()
    assert LLAMA.error(netdsl.load("netdsl:llama.net").build(weights=theirs), theirs) < 1e-4


def test_on_the_command_line(folder, capsys):
    file = str(folder / "toy.net")
    for flags in (["--config", str(folder)], ["--weights", str(folder)]):
        assert main(["check", file, *flags]) == 0
        assert "Parameters: 63\n" in capsys.readouterr().out
    assert main(["sweep", file, "--config", str(folder), "--set", "classes=1,2", "--format", "csv"]) == 0
    assert ",49," in capsys.readouterr().out
    assert main(["diff", file, file, "--config", str(folder)]) == 0
    assert "63" in capsys.readouterr().out
    assert main(["check", "netdsl:swiglu.net", "--config", str(folder)]) == 1
    assert "no `config` declaration" in capsys.readouterr().err
    assert main(["check", file, "--config", str(folder / "nothing.json")]) == 2


def test_a_param_may_choose_the_outputs_and_the_rules():
    source = """
        param wide = False
        input: [B, 4]
        output small
        output large
        if wide:
            large = linear(8, name="large")
        else:
            small = linear(2, name="small")
        weights: {"fc": "large" if wide else "small"}
    """
    for name, size in (("small", 2), ("large", 8)):
        net = netdsl.loads(source, params={"wide": size == 8})
        assert list(net.outputs) == [name]
        model = net.build(weights={"fc.weight": torch.ones(size, 4), "fc.bias": torch.ones(size)})
        assert model(torch.ones(1, 4)).tolist() == [[5.0] * size]


def test_a_copy_imports_the_copies_beside_it(tmp_path, capsys):
    mine, blocks = tmp_path / "nets" / "mine.net", tmp_path / "nets" / "llama.net"
    assert main(["copy", "qwen3", "-o", str(mine)]) == main(["copy", "qwen3", "-o", str(mine)]) == 0
    assert netdsl.load(mine).parameter_count == 596_049_920
    blocks.write_text(blocks.read_text().replace("swiglu(", "feed_forward("))
    assert netdsl.load(mine).parameter_count == 596_049_920 - 28 * 1024 * 3072
    mine.unlink()
    assert main(["copy", "qwen3", "-o", str(mine)]) == 2
    assert "feed_forward" in blocks.read_text()
    assert not mine.exists()
    assert main(["copy", "qwen3", "-o", str(mine), "--force"]) == 0
    assert netdsl.load(mine).parameter_count == 596_049_920
    assert main(["copy", "qwen3", "-o", str(blocks), "--force"]) == main(["copy", "lama"]) == 2
    assert "did you mean llama?" in capsys.readouterr().err


def test_a_shipped_file_is_built_into_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["build", "netdsl:swiglu.net"]) == main(["build", "netdsl:swiglu.net"]) == 0
    assert [path.name for path in tmp_path.iterdir()] == ["swiglu.py"]
