"""A file as people really save it gives the same result as a clean one."""

import textwrap

import pytest

import netdsl

CLEAN = """\
input: [B, 8]

def block(x, width):
    linear(
        width,  # a comment
    )
    if width > 4:
        relu()

block(6)
"""
FORMS = {
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "tabs": lambda text: text.replace("    ", "\t"),
    "trailing blanks": lambda text: text.replace("\n", " \t\n"),
    "blank lines": lambda text: "\n\n" + text.replace("\n", "\n  \n"),
    "no final newline": str.rstrip,
    "non-ascii comments": lambda text: text.replace("\n", " # größe ( ' 幅\u2028\n"),
    "wholly indented": lambda text: "\n" + textwrap.indent(text, " " * 8) + "    ",
    "continued lines": lambda text: text.replace("> 4", "> \\\n4"),
    "docstring": lambda text: '"""It\'s\n  (a model\n"""\n' + text,
}


@pytest.mark.parametrize("form", FORMS)
def test_the_form_does_not_matter(form, tmp_path):
    path = tmp_path / "modèle 網.net"
    path.write_bytes(FORMS[form](CLEAN).encode())
    assert str(netdsl.load(path)) == str(netdsl.loads(FORMS[form](CLEAN))) == str(netdsl.loads(CLEAN))
    assert netdsl.load(path).parameter_count == 54


@pytest.mark.parametrize("encoding", ["utf-16", "latin-1"])
def test_other_encodings_are_named_as_the_cause(encoding, tmp_path):
    path = tmp_path / "model.net"
    path.write_bytes((CLEAN + "# größe").encode(encoding))
    with pytest.raises(netdsl.CheckError, match="not UTF-8"):
        netdsl.load(path)


def test_positions_are_those_of_the_editor():
    with pytest.raises(netdsl.CheckError) as caught:
        netdsl.loads("\ufeffinput: [B, 8]\r\n\r\né = 1; linear(nope)\r\n")
    (found,) = caught.value.diagnostics
    assert (found.line, found.column) == (3, 15)


def test_a_pin_is_not_a_matrix_product():
    network = netdsl.loads("input: [B, 4, 4]\nh = swiglu@1(8)\nh@x")
    assert [layer["operation"] for layer in network.to_json()["layers"]] == ["swiglu", "matmul"]
