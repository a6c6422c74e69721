import csv
import io
import json
import sys

import pytest

import netdsl
from netdsl.tools.sizing import sweep
from tests.sizing.cases import DECODER, EXAMPLES, GPT2, gpt2_parameters


def test_every_combination_has_a_row_in_order():
    variants = sweep(GPT2, {"width": [120, 240], "layers": range(1, 3)})
    expected = [(width, layers) for width in (120, 240) for layers in (1, 2)]
    assert [tuple(variant.settings.values()) for variant in variants] == expected
    assert [variant.costs.parameters for variant in variants] == [gpt2_parameters(*e) for e in expected]


def test_an_invalid_combination_shows_its_reason_and_the_rest_go_on(run):
    status, out, _ = run("sweep", GPT2, "--set", "width=100,wide,120")
    indivisible, wrong_type, valid = out.splitlines()[1:4]
    assert status == 0
    assert "does not divide into 12 heads" in indivisible
    assert "takes a number" in wrong_type
    assert "vocab=50257" in wrong_type
    assert f"{gpt2_parameters(120):,}" in valid


def test_a_sweep_with_no_valid_combination_fails(run):
    status, _, err = run("sweep", GPT2, "--set", "width=100,101")
    assert status == 1
    assert "E_CONSTRAINT" in err


def test_free_dimensions_can_be_swept(run):
    out = run("sweep", GPT2, "--dim", "B=1", "--dim", "T=1,2048", "--format", "json").out
    short, too_long = json.loads(out)
    assert (short["settings"], short["kv_cache_bytes"]) == ({"B": 1, "T": 1}, 12 * 2 * 768 * 4)
    assert (too_long["ok"], too_long["macs"]) == (False, None)
    assert sweep(GPT2, {"T": [1]}, dims={"B": 1})[0].costs.macs == short["macs"]


def test_a_network_keeps_the_settings_that_it_was_loaded_with():
    (variant,) = sweep(netdsl.load(GPT2, params={"layers": 3}), {"width": [24]}, params={"vocab": 7})
    assert variant.costs.parameters == gpt2_parameters(24, 3, 7)


@pytest.mark.parametrize(
    ("path", "setting", "values"),
    [
        (GPT2, "layers=1..3", [1, 2, 3]),
        (GPT2, "layers=2..9:3, 20", [2, 5, 8, 20]),
        (DECODER, "ffn=gelu,'a,b'", ["gelu", "a,b"]),
        (EXAMPLES / "resnet18.net", "depths=(1,1),(2, 1, 1)", [[1, 1], [2, 1, 1]]),
        (EXAMPLES / "llama.net", "tied=true,False", [True, False]),
    ],
)
def test_values_are_lists_and_ranges(run, path, setting, values):
    rows = json.loads(run("sweep", path, "--set", setting, "--format", "json").out)
    assert [value for row in rows for value in row["settings"].values()] == values


def test_csv_has_plain_numbers_and_no_spreadsheet_formulas(run):
    out = run("sweep", DECODER, "--set", "ffn=gelu,=1+1,\x1b[2J", "--format", "csv").out
    plain, formula, escape = csv.DictReader(io.StringIO(out))
    assert int(plain["parameters"]) == netdsl.load(DECODER).parameter_count
    assert (formula["ffn"], formula["parameters"]) == ("'=1+1", "")
    assert "ffn is one of" in formula["error"]
    assert escape["ffn"] == "\\x1b[2J"


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        (["--set", "widht=1,2"], "did you mean `width`?"),
        (["--set", "width="], "is empty"),
        (["--set", "width=9..1"], "is empty"),
        (["--set", "width=1..9:0"], "is empty"),
        (["--set", "width=1..2000", "--set", "layers=1..2000"], "at most 1,000,000"),
        ([], "nothing to sweep"),
    ],
)
def test_bad_input_lists_what_the_file_accepts(run, words, problem):
    status, out, err = run("sweep", GPT2, *words)
    assert status
    assert not out
    assert problem in err
    assert "vocab=50257, width=768, layers=12, heads=12, hidden=None, context=1024" in err


@pytest.mark.parametrize("values", [768, "768", []])
def test_python_needs_a_list_of_values(values):
    with pytest.raises(ValueError, match="width=768"):
        sweep(GPT2, {"width": values})


def test_progress_goes_to_stderr(run, monkeypatch):
    monkeypatch.setattr("netdsl.tools.cli.sweep._LOG_SECONDS", 0)
    _, out, err = run("sweep", GPT2, "--set", "layers=1,2", "--format", "json")
    assert len(json.loads(out)) == 2
    assert "Checked 2 of 2" in err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    assert "Checking" in run("sweep", GPT2, "--set", "layers=1,2").err
