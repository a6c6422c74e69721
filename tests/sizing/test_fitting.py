import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import netdsl
from netdsl.tools.sizing import fit
from netdsl.tools.sizing.quantities import read_count
from netdsl.tools.sizing.searching import Search
from tests.sizing.cases import DECODER, GPT2, gpt2_parameters

GELU = "param width = 256\ninput: [B, width]\nfeed_forward(4 * width, bias=False)"
SWIGLU = "param width = 256\nparam hidden = 64\ninput: [B, width]\nswiglu(hidden)"


@pytest.mark.parametrize(("width", "hidden"), [(256, 680), (512, 1368)])
def test_a_gated_block_matches_a_plain_one(run, write, width, hidden):
    words = ["fit", write(SWIGLU), "--vary", "hidden", "--match", write(GELU, "gelu.net"), "--multiple", 8]
    report = json.loads(run(*words, "--set", f"width={width}", "--format", "json").out)
    assert (report["value"], report["difference"]) == (hidden, 3 * width * hidden - 8 * width**2)
    plain = netdsl.loads(GELU, params={"width": width})
    assert (
        fit(netdsl.loads(SWIGLU), "hidden", match=plain, multiple=8, params={"width": width}).value == hidden
    )


@pytest.mark.parametrize(
    ("words", "hidden"),
    [([], 256), (["--set", "width=256", "--match-set", "ffn=gelu", "--multiple", 8], 680)],
)
def test_a_file_matches_itself_under_other_settings(run, words, hidden):
    out = run("fit", DECODER, "--vary", "gated_hidden", "--match", DECODER, "--set", "ffn=swiglu", *words).out
    assert out.startswith(f"gated_hidden = {hidden}\n")


@pytest.mark.parametrize("target", [700_000, 50_000_000, 124_000_000, 7_000_000_000])
def test_only_valid_widths_are_found(target):
    best = min(range(12, 9000, 12), key=lambda width: abs(gpt2_parameters(width) - target))
    result = fit(GPT2, "width", parameters=target)
    assert (result.value, result.parameters, result.reachable) == (best, gpt2_parameters(best), True)


@pytest.mark.parametrize("target", [1, 700, 2_500, 9_000, 10**6])
@pytest.mark.parametrize(
    "body",
    [
        "conv(48, 3, groups=n)",
        "conv(8, n)",
        'assert n % 2 == 1 and n < 100, "odd"\nconv(8, 1)\nconv(8 * n, 1)',
        'assert n <= 100, "small"\nconv(round_to(n + 16, 16), 1)',
    ],
)
def test_the_search_agrees_with_trying_every_value(body, target):
    source, counts = f"param n = 3\ninput: [B, 48, 9, 9]\n{body}", []
    for n in range(1, 101):
        with suppress(netdsl.CheckError):
            counts.append(netdsl.loads(source, params={"n": n}).parameter_count)
    result = fit(netdsl.loads(source), "n", parameters=target)
    assert abs(result.difference) == min(abs(count - target) for count in counts)
    assert result.reachable == (min(counts) <= target <= max(counts))


@settings(max_examples=200, deadline=None, derandomize=True)
@given(
    gaps=st.lists(st.integers(1, 200), min_size=2, max_size=30),
    sign=st.sampled_from([1, -1]),
    target=st.integers(0, 10**7),
    start=st.integers(0, 29),
)
def test_any_pattern_of_valid_values_is_searched_to_the_end(gaps, sign, target, start):
    counts = {(at := sum(gaps[: index + 1])): sign * at * at for index in range(len(gaps))}
    best = Search(counts.get, sign * target, 1, 2**31).nearest(list(counts)[start % len(counts)])
    assert abs(counts[best] - sign * target) == min(abs(count - sign * target) for count in counts.values())


def test_a_search_takes_few_checks():
    tried = []

    def measure(width):
        tried.append(width)
        return None if width % 12 else gpt2_parameters(width)

    assert Search(measure, 350_000_000, 1, 2**31).nearest(768) == 1392
    assert len(tried) < 50


def test_a_float_param_moves_in_hundredths():
    network = netdsl.loads("param ratio = 4.0\ninput: [B, 100]\nlinear(round(100 * ratio), bias=False)")
    assert fit(network, "ratio", parameters=26_700).value == 2.67
    assert fit(network, "ratio", parameters=26_700, multiple=0.25).value == 2.75


@pytest.mark.parametrize(
    ("words", "nearest"), [(["--parameters", "1M"], 1), (["--parameters", "1B", "--range", "2..20"], 20)]
)
def test_an_unreachable_target_says_so_and_gives_the_nearest(run, words, nearest):
    status, out, _ = run("fit", GPT2, "--vary", "layers", *words)
    assert status == 1
    assert "unreachable" in out
    assert f"layers = {nearest}\nParameters: {gpt2_parameters(layers=nearest):,}" in out


def test_a_target_past_the_checkers_limits_says_so(monkeypatch):
    monkeypatch.setattr("netdsl.limits.STEPS", 20_000)
    with pytest.raises(netdsl.CheckError, match="the nearest tried is layers = ") as caught:
        fit(GPT2, "layers", parameters="100T")
    assert caught.value.code == "E_LIMIT"


def test_a_program_that_no_value_mends_shows_its_error():
    with pytest.raises(netdsl.CheckError, match="does not divide into 7 heads"):
        fit(GPT2, "vocab", parameters="1B", params={"heads": 7, "layers": 1})


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        (["--vary", "widht"], "did you mean `width`?"),
        (["--vary", "ffn"], "is not a number"),
        (["--vary", "heads"], "does not change the parameter count"),
        (["--vary", "width", "--range", "9..1"], "is empty"),
        (["--vary", "width", "--range", "9..15", "--multiple", "8"], "is empty"),
        (["--vary", "width", "--multiple", "0"], "positive number"),
        (["--vary", "width", "--multiple", "nan"], "positive number"),
        (["--vary", "width", "--set", "layers=deep"], "takes a number"),
        (["--vary", "width", "--set", "depth=2"], "no param `depth`"),
    ],
)
def test_bad_input_lists_what_the_file_accepts(run, words, problem):
    status, out, err = run("fit", DECODER, "--parameters", "1M", *words)
    assert status
    assert not out
    assert problem in err
    assert "width=96" in err


@pytest.mark.parametrize(
    ("text", "count"),
    [("124M", 124_000_000), ("1.5b", 1_500_000_000), ("4.35k", 4350), ("3e6", 3_000_000), ("1,024", 1024)],
)
def test_counts_are_read_exactly(text, count):
    assert read_count(text) == count


@pytest.mark.parametrize("text", ["", "0", "-5", "1.5", "1,5M", "many", "inf", "1e999"])
def test_other_text_is_not_a_count(text):
    with pytest.raises(ValueError, match="like 124M"):
        read_count(text)
