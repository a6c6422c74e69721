"""Records and traits, as a plugin uses them."""

import pytest

import netdsl
from netdsl.ir.walking import calls_in
from netdsl.testing import check_operator
from tests.operators.guide import FILES, write

HALVED = "input: [2, 8, 5]\nlinear(6)\nhalve()"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, FILES))
    return tmp_path


def halve_with(folder, *lines):
    write(folder, {"more.py": FILES["halve.py"] + "".join(f"    {line}\n" for line in lines)})
    return ["more.py"]


def test_profile_calls_an_undeclared_cost_unknown():
    profile = netdsl.profile(netdsl.loads(HALVED, plugins=["halve.py"]))
    text = str(profile)
    assert f"Multiply-adds: {2 * 8 * 5 * 6} + unknown" in text
    assert "`halve` does not declare its multiply-adds or own memory" in text
    linear, halve = profile.to_json()["blocks"]
    assert linear["unknown"] == []
    assert {"macs", "training_bytes"} <= set(halve["unknown"])
    assert "kv_cache_bytes" not in halve["unknown"]


def test_diff_and_sweep_name_it_too(folder):
    write(folder, {"a.net": "param width = 6\n" + HALVED.replace("(6)", "(width)")})
    for report in (
        netdsl.diff("a.net", "a.net", plugins=["halve.py"]),
        netdsl.sweep("a.net", {"width": [3, 4]}, plugins=["halve.py"]),
    ):
        assert "`halve` does not declare" in str(report)
        assert "`halve` does not declare" in str(report.to_json())


def test_a_declared_cost_is_known(folder):
    plugins = halve_with(folder, "returns_view = True", "def macs(self, a): return 0")
    assert "nknown" not in str(netdsl.profile(netdsl.loads(HALVED, plugins=plugins)))


def test_cached_code_has_unknown_state_until_it_is_declared(folder):
    plugins = halve_with(folder, "def cached(self, a, time): return None")
    assert "KV cache: unknown" in str(netdsl.profile(netdsl.loads(HALVED, plugins=plugins)))


def test_an_argument_that_solve_overwrites_is_still_kept_as_given(folder):
    text = FILES["adapter.py"] + "    def solve(self, a, rules): a.rank = 2 * a.rank\n"
    network = netdsl.loads(
        "input: [B, 6]\nadapter(4)", plugins=[write(folder, {"twice.py": text}) / "twice.py"]
    )
    [step] = calls_in(network.graph.root.body)
    assert (step.operation.arguments, network.parameter_count) == ({"rank": 4}, 13 * 8 + 6)


def test_a_record_declares_the_same_operator_as_a_tuple():
    check_operator("slope", plugins=["slope.py"])
    network = netdsl.loads("input: [B, 6]\nslope(0.5, shared=True)", plugins=["slope.py"])
    assert network.parameter_count == 1
    with pytest.raises(netdsl.CheckError, match="at most 1 positional"):
        netdsl.loads("input: [B, 6]\nslope(0.5, True)", plugins=["slope.py"])


def test_a_plugin_may_add_to_the_arguments_of_a_typed_operator(folder):
    text = """
from netdsl.operators import Int
from netdsl.ops.dense import Linear
class Mine(Linear):
    identity = "mine@1"
    arguments = (*Linear.arguments, Int("times", 1, ""))
    def macs(self, a): return a.times * super().macs(a)
"""
    network = netdsl.loads(
        "input: [2, 6]\nmine(4, times=3)", plugins=[write(folder, {"m.py": text}) / "m.py"]
    )
    assert netdsl.profile(network).total.macs == 3 * 2 * 6 * 4


@pytest.mark.parametrize(
    ("roles", "complaint"),
    [
        ({"down.weight": 0, "down.bias": 0, "up.weight": 1}, None),
        ({"down.weight": 0, "up.weight": 1}, "roles"),
        ({"down.weight": 1}, "is not 5 hidden"),
        ({"gone": 0}, "not in the state dict"),
    ],
)
def test_conformance_tries_the_roles_of_axes(folder, roles, complaint):
    method = f"""
    def weight_roles(self, a):
        from netdsl.operators import AxisRole
        return {{key: AxisRole(axis, "hidden", a.rank) for key, axis in {roles}.items()}}
"""
    plugins = [write(folder, {"roles.py": FILES["adapter.py"] + method}) / "roles.py"]
    if complaint is None:
        check_operator("adapter", plugins=plugins)
    else:
        with pytest.raises(AssertionError, match=complaint):
            check_operator("adapter", plugins=plugins)
