"""Compile-time code against Python itself, on seeded random programs."""

import ast
import math
import os
import random

import pytest

import netdsl

PROGRAMS = int(os.environ.get("PROGRAMS", "400"))
NUMBERS, LISTS, DICTS = ("n", "m"), ("a", "b", "c"), ("d", "e")
PRELUDE = """
n, m = 2, -3
a = b = [3, 1, 4]
c = [2, 7]
d = {"p": 1, "q": 5}
e = {"p": 0}
rows = [a, c]
text = "it's"
def grown(x, items, by=[8]):
    items += by
    by += [len(by)]
    return tanh(x), items
def rebound(x, items):
    items = items + [9]
    return tanh(x), {"inner": items, "outer": c}
def counted(x, table):
    table["p"] += 1
    return tanh(x), [table]
"""
# Braces mark the holes, so « and » stand for those of the program.
STATEMENTS = (
    "{N} = {n}",
    "{N} += {n}",
    "{N} //= {n}",
    "n, m = m, {n}",
    "{L} = {l}",
    "{L} += {l}",
    "{L} += {i}",
    "{L} *= {n} % 3",
    "{L}.append({n})",
    "{L}[{n} % 2] = {n}",
    "{L}[{n} % 2] -= {n}",
    "{L}[{L}.pop() % 2] *= {n}",
    "n, {L}[n % 2] = {n}, {n}",
    "rows = [{l}] * 2",
    "rows[{n} % 2] += {l}",
    "rows[{n} % 2].append({n})",
    "{D} = {D}",
    "{D}[{k}] = {n}",
    '{D}["p"] += {n}',
    "x, {L} = grown(x, {l})",
    "x, {L} = grown(x, {l}, {l})",
    "x, both = rebound(x, {l})\n{L} = both[('inner', 'outer')[{n} % 2]]",
    "x, [{D}] = counted(x, {D})",
    "if {b}:\n    {s}\nelif {b}:\n    {s}\nelse:\n    {s}",
    "for v in {i}:\n    {guard}\n    m += v\n    {s}",
    "for n, v in enumerate({i}, {n}):\n    {guard}\n    {s}\n    m -= v",
    "for n, v in zip({i}, {i}):\n    {guard}\n    if {b}:\n        continue\n    {s}\n    m += v",
    "for key, v in {D}.items():\n    {guard}\n    {s}\n    m += v",
    "{L} = [v + {n} for v in {i} if {b}] + [1, 2]",
    "rows = [[m * v for v in row] + [m] for m, row in enumerate(rows)]",
    "{D} = «key: v - {n} for key, v in {D}.items()»",
    "text = {t}",
    "text += {t}",
    "assert {b} or not {b}",
)
FORMS = {
    "N": NUMBERS,
    "L": LISTS,
    "D": DICTS,
    "k": ('"p"', '"q"', "1", "True"),
    "guard": ("turns += 1\nif turns > 6:\n    break",),
    "n": (
        *NUMBERS,
        *("0", "1", "2", "5", "{L}[0]", "{L}[-1]", "{L}.pop()", "{L}.pop(0)", '{D}["p"]', "len({l})"),
        *("({n} + {n})", "({n} - {n} * {n})", "({n} // {n})", "({n} % {n})", "-{n} ** 2", "abs({n})"),
        *("sum({i})", "sum({l}, {n})", "max({l})", "min({n}, {n})", "int({n} / 2)", "round({n} / 2)"),
        *("({n} if {b} else {n})", "({n} or {n})", "({n} and {n})", "(({b}) + 1)"),
        *("sum(n * n for n in {i})", "{D}.get({k}, {n})", "floor({n} / 2)", "ceil({n} * pi)", "len({t})"),
    ),
    "l": (
        *LISTS,
        *LISTS,
        *("rows[0]", "rows[1]", "[{n}, {n}]", "[*{i}, {n}]", "({L} + {l})", "{L}[:]", "{L}[{n}:]"),
        *("{L}[::-1]", "({l} or {l})", "{L} * ({b})"),
        *("list({i})", "sorted({i})", "[n - m for n in {i} for m in range(n % 3) if n != m]"),
    ),
    "t": (
        *("str({n})", "str({l})", "str({D})", "str(tuple({i}))", "str(float({n}))", "str(dict({D}, r={n}))"),
        *("f'a«n»b«m * 2:03d»'", "f'«« «a[0] / 3:.2f» »»'", "f'«text!r:>12»|«d»'", "f'«n = »\\t«text=»'"),
        *("F'«n:«len(c)»d»«n != m»«d[\"p\"]:+»'", "f'«[v for v in c if v]»«a[::2]»«None»«(n,)»'"),
    ),
    "i": ("{l}", "{L}", "{L}", "range({n} % 4)", "reversed({L})", "{D}.values()", "({n}, {n})"),
    "b": (
        *("{n} < {n}", "{n} <= {n} != {n}", "{n} in {l}", "{k} not in {D}", "{l} == {l}", "{L} is {L}"),
        *("{D} is not {D}", "{D} == {D}", "not {l}"),
        *("any([v > {n} for v in {i}])", "all(v for v in {L})"),
    ),
    "s": STATEMENTS,
}
STATE = ("n", "m", "a", "b", "c", "d", "e", "rows", "text", "a is b", "b is c", "d is e", "rows[0] is a")


def written(rng, kind, depth=0):
    forms = FORMS[kind]
    if depth > 2:
        forms = [form for form in forms if not form.startswith(("if", "for"))]
    if depth > 3:
        forms = [form for form in forms if "{n}" not in form and "{l}" not in form] or forms
    lines = []
    for line in rng.choice(forms).split("\n"):
        margin = line[: len(line) - len(line.lstrip())]
        first, *rest = line.split("{")
        for piece in rest:
            hole, _, after = piece.partition("}")
            first += written(rng, hole, depth + 1).replace("\n", "\n" + margin) + after
        lines.append(first)
    return "\n".join(lines)


def runs_in_python(source):
    """The final state, or None if Python refuses the program."""
    variables = {"x": None, "tanh": lambda x: x, "floor": math.floor, "ceil": math.ceil, "pi": math.pi}
    try:
        exec(source, variables)
    except (IndexError, ValueError, ZeroDivisionError, AssertionError, RuntimeError):
        return None
    return [eval(text, variables) for text in STATE]


def is_known_difference(source):
    """Written out in place, `sum((1, 2))` names axes."""
    return any(
        isinstance(node, ast.Call)
        and getattr(node.func, "id", "") == "sum"
        and isinstance(node.args[0], ast.Tuple)
        for node in ast.walk(ast.parse(source))
    )


@pytest.mark.parametrize("batch", range(4))
def test_compile_time_code_computes_what_python_would(batch):
    compared = 0
    for seed in range(batch, PROGRAMS, 4):
        rng = random.Random(seed)
        source = PRELUDE + "turns = 0\n" + "\n".join(written(rng, "s") for _ in range(rng.randint(2, 6)))
        source = source.replace("«", "{").replace("»", "}")
        if is_known_difference(source):
            continue
        try:
            found = netdsl.loads(f"input x: [B, 4]\n{source}\nparam state = [{', '.join(STATE)}]\nout = x")
        except netdsl.CheckError as error:
            # Python has no limits, so it is not given what passes ours.
            is_too_large = any(diagnostic.code == "E_LIMIT" for diagnostic in error.diagnostics)
            assert is_too_large or runs_in_python(source) is None, f"{source}\n{error}"
        else:
            assert repr(found.params["state"]) == repr(runs_in_python(source)), source
            compared += 1
    assert compared > PROGRAMS // 20
