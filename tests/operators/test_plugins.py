import importlib.util
import json
import sys

import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import save_file

import netdsl
from netdsl.testing import check_operator
from netdsl.tools.cli import main
from tests.operators.guide import FILES, write
from tests.support import assert_same, build, codes, diagnostics

ADAPTER = FILES["adapter.py"]
USE = "input: [B, 6]\nadapter(2)"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, FILES))
    return tmp_path


def changed(folder, old, new, name="changed.py"):
    assert old in ADAPTER
    return write(folder, {name: ADAPTER.replace(old, new)}) / name


def note_for(plugin):
    [error] = diagnostics(USE, plugins=[plugin])
    assert error.code == "E_OPERATOR"
    return "\n".join(error.notes)


def test_the_guides_operator_is_under_30_lines():
    assert len(ADAPTER.splitlines()) < 30


@pytest.mark.parametrize("name", ["adapter", "halve"])
def test_the_guides_operators_conform(name):
    check_operator(name, plugins=[f"{name}.py"])


def test_it_computes_its_formula_at_an_inferred_width():
    model = build(FILES["tuned.net"], plugins=["adapter.py"])
    w = model.state_dict()

    def oracle(x):
        x = F.linear(x, w["n0.weight"], w["n0.bias"])
        hidden = F.linear(x, w["n1.down.weight"], w["n1.down.bias"]).clamp(min=0)
        return x + F.linear(hidden, w["n1.up.weight"], w["n1.up.bias"])

    assert_same(model, oracle, torch.randn(2, 3, 16, dtype=torch.float64))


def test_the_flag_reaches_check_and_build(folder, capsys):
    assert main(["check", "tuned.net"]) == 1
    assert main(["build", "tuned.net", "--plugin", "adapter.py"]) == 0
    assert f"Parameters: {17 * 64 + 65 * 4 + 5 * 64:,}" in capsys.readouterr().out
    assert "class Bottleneck(nn.Module):" in (folder / "tuned.py").read_text()


def test_an_imported_module_is_a_plugin(folder, monkeypatch):
    spec = importlib.util.spec_from_file_location("imported_adapter", folder / "adapter.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, module)
    spec.loader.exec_module(module)
    check_operator("adapter", plugins=[module])


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("a.rank, a.D, True)", "a.rank, a.D, False)", "state dict"),
        ("2 * product", "product", "multiply-adds"),
        ("out[B, ..., D]", "out[B, ..., 2*D]", "`out` is"),
        (".relu())", ".relu()).float()", "is torch.float32"),
    ],
)
def test_conformance_catches_a_false_declaration(folder, old, new, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check_operator("adapter", plugins=[changed(folder, old, new)])


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("from torch import nn", "import no_such_package", "'no_such_package' (changed.py, line 2)"),
        ("from torch import nn", "raise SystemExit(3)", "SystemExit: 3"),
        ("from torch import nn", "def (", "SyntaxError"),
        ('    identity = "adapter@1"\n', "", "declares no operator"),
        ("adapter@1", "adapter", "an identity looks like `name@1`"),
        ("adapter@1", "relu@2", "`relu` is the name of a built-in operator"),
        ("adapter@1", "for@1", "`for` is a keyword"),
        ("    ports =", "    port =", "declares no `ports`"),
        ("    ports =", '    notation = "-tensor"\n    ports =', "only a built-in"),
        ("    ports =", '    works_on = "first"\n    ports =', "`works_on` must be"),
        ("    ports =", '    block = "gone.net:f"\n    ports =', "gone.net"),
        (" -> ", " => ", "cannot read the port pattern"),
        ("out[B, ..., D]", "out[B, ..., D // 2]", "compute it in `solve`"),
        ("out[B, ..., D]", "out[B, ..., D]:complex", "`complex` is not a dtype"),
        ("x[B, ..., D]", "x?[B, ..., D]", "an input that is not optional"),
        ('bottleneck."),)', 'bottleneck."))', "`arguments` must be a tuple"),
        ('adapter(5)",)', 'adapter(5)")', "`examples` must be a tuple"),
        ('"rank", 8', '"rank", 0', "`rank` refuses its own default"),
        ('"rank", 8', '"name", 8', "every call takes `name=`"),
        ('"rank", 8', '"x", 8', "`x` is declared twice"),
        ("def torch", "def lower", "needs `torch` or `block`"),
        ("a.D, a.rank)\n", 'a.D, a.rank)\nclass Again(Adapter): identity = "adapter@1"', "adapter@1 twice"),
    ],
)
def test_a_broken_plugin_is_named_and_harms_no_other_program(folder, old, new, cause):
    plugin = changed(folder, old, new)
    note = note_for(plugin)
    assert f"the plugin {plugin} failed to load" in note
    assert cause in note
    assert codes("input: [B, T, 6]\nrelu()\nhalve()", plugins=[plugin, "halve.py"]) == []


def test_a_missing_plugin_is_named():
    assert "the plugin gone.py failed to load: FileNotFoundError" in note_for("gone.py")


@pytest.mark.parametrize("method", ["weights", "torch"])
def test_a_method_that_raises_fails_the_check_and_names_its_file(folder, method):
    plugin = changed(folder, f"def {method}(self, a):", f"def {method}(self, a):\n        1 / 0")
    [error] = diagnostics(USE, plugins=[plugin])
    assert error.code == "E_OPERATOR"
    assert "changed.py" in error.message
    assert "ZeroDivisionError" in error.message


def test_a_plugin_runs_only_when_needed_and_only_once(folder):
    write(folder, {"counting.py": "with open('runs', 'a') as file: file.write('x')\n1 / 0"})
    assert codes("input: [B, 6]\nrelu()", plugins=["counting.py"]) == []
    assert not (folder / "runs").exists()
    assert codes("input: [B, 6]\nthis()\nthat()", plugins=["counting.py"]) == ["E_OPERATOR"] * 2
    assert (folder / "runs").read_text() == "x"


def test_what_a_plugin_prints_stays_out_of_the_report(folder, capsys):
    plugin = changed(folder, "from torch import nn", "from torch import nn\nprint('hello')")
    assert main(["check", "tuned.net", "--format", "json", "--plugin", str(plugin)]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["ok"]
    assert err == "hello\n"


def test_an_edit_is_seen_at_once(folder):
    for rank in (3, 4):
        plugin = changed(folder, '"rank", 8', f'"rank", {rank}')
        assert netdsl.loads("input: [B, 6]\nadapter()", plugins=[plugin]).parameter_count == 13 * rank + 6


def test_two_plugins_cannot_share_a_name(folder):
    other = changed(folder, '"rank", 8', '"rank", 9')
    [error] = diagnostics(USE, plugins=["adapter.py", other])
    assert f"the plugins adapter.py and {other} both declare `adapter`" in error.notes
    assert codes(USE, plugins=["adapter.py", folder / "adapter.py"]) == []


def test_a_pin_keeps_the_old_version(folder):
    newer = 'class Newer(Adapter):\n    identity = "adapter@2"\n    arguments = (Size("rank", 1, ""),)\n'
    write(folder, {"two.py": ADAPTER + newer})
    counts = [
        netdsl.loads(f"input: [B, 6]\n{call}()", plugins=["two.py"]) for call in ("adapter@1", "adapter")
    ]
    assert [net.parameter_count for net in counts] == [13 * 8 + 6, 13 * 1 + 6]


def test_a_plugin_may_extend_a_built_in_operator(folder):
    text = "from netdsl.ops.sequence import *\nfrom netdsl.ops.dense import Linear\n"
    write(folder, {"mine.py": text + 'class Mine(Linear): identity = "mine@1"'})
    model = build("input: [B, 6]\nmine(4, equalized=True)", plugins=["mine.py"])
    assert model(torch.zeros(2, 6, dtype=torch.float64)).shape == (2, 4)


def test_a_composite_is_a_block_beside_the_plugin(folder):
    declaration = '''
from netdsl.operators import Operator, Size
class Mixer(Operator):
    """Widens and narrows."""
    identity, ports, block = "mixer@1", "x[B, D] -> out[B, D]", "blocks.net:mixer"
    arguments = (Size("hidden", 7, "The inner width."),)
    examples = ("input: [B, 5]\\nmixer()",)
'''
    block = (
        'def mixer(x, hidden, D):\n    linear(hidden, name="a")\n    linear(D, name="b", init={"bias": 2})\n'
    )
    write(folder, {"sub/mixer.py": declaration, "sub/blocks.net": block})
    check_operator("mixer", plugins=["sub/mixer.py"])
    model = netdsl.loads("input: [B, 5]\nmixer()", plugins=["sub/mixer.py"]).build()
    assert model.state_dict()["n0.b.bias"].tolist() == [2] * 5


@pytest.mark.parametrize(
    "line",
    [
        "",
        'from "adapter.py" import adapter',
        'from "adapter" import adapter',
        'from "linked.net" import adapter',
        "import adapter",
        "from adapter import Adapter",
        'plugin: "adapter.py"',
        'plugins = ["adapter.py"]',
        'param plugin = "adapter.py"',
        "# netdsl: --plugin adapter.py",
    ],
)
def test_a_program_cannot_load_a_plugin(folder, line):
    write(folder, {"adapter.py": f"open('ran', 'w').close()\n{ADAPTER}", "m.net": f"{line}\n{USE}"})
    (folder / "linked.net").symlink_to("adapter.py")
    assert main(["check", "m.net"]) == 1
    assert not (folder / "ran").exists()
    assert codes(USE, plugins=["adapter.py"]) == []
    assert (folder / "ran").exists()


FLIP = "input: [B, 6]\nflip(1)"


def test_a_given_plugin_keeps_a_name_that_was_built_in_later(folder):
    plugin = changed(folder, "adapter@1", "flip@1")
    model, x = netdsl.loads(FLIP, plugins=[plugin]).build(), torch.randn(2, 6)
    torch.testing.assert_close(model(x), x + model.n0.up(model.n0.down(x).relu()))


def test_a_built_in_operator_does_not_stand_in_for_a_broken_plugin(folder):
    [error] = diagnostics(FLIP, plugins=[changed(folder, "from torch import nn", "import no_such_package")])
    assert error.code == "E_OPERATOR" and "no_such_package" in error.notes[0]


def test_a_saved_model_keeps_the_operator_that_it_was_made_with(folder):
    plugins, x = [changed(folder, "adapter@1", "flip@1")], torch.randn(2, 6)
    netdsl.save(netdsl.loads(FLIP).build(), "built_in.safetensors")
    torch.testing.assert_close(netdsl.restore("built_in.safetensors", plugins=plugins)(x), x.flip(1))

    model = netdsl.loads(FLIP, plugins=plugins).build()
    netdsl.save(model, "new.safetensors")
    with safe_open("new.safetensors", "pt") as file:
        metadata = file.metadata()
    recipe = json.loads(metadata["netdsl.network"])
    del recipe["built_in"]
    save_file(model.state_dict(), "old.safetensors", metadata | {"netdsl.network": json.dumps(recipe)})
    for path in ("new.safetensors", "old.safetensors"):
        torch.testing.assert_close(netdsl.restore(path, plugins=plugins)(x), model(x))
        with pytest.raises(netdsl.CheckError, match="plugin that is not loaded"):
            netdsl.restore(path)
