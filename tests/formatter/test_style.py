import subprocess
import sys

import pytest

from netdsl.diagnostics.source import Source
from netdsl.formatter.program import formatted
from tests.support import codes

LONG = ", ".join(f"argument_{number}=True" for number in range(5))
PYTHON = f"""\
x=linear( 64,bias = False,name='head' )#why
y = - x+ 2*-w [ 0 ]//3 @z
a,b=split (64) ;relu( );
w = 2 ** level + (a+b)**2 + 2**depths[0] + a ** -1 + a**b**c
x [ : ,0 ] + x[ ... ,:64] + x[:,1 :-1: 2] + x[:,n+1:] + x[:,:x.shape[1]//2] + x[::n+1]
n = 0XFF + .5 + 1. + 1E+3 + 1_000
s = 'it\\'s', 'say "hi"', '\\\\'
f( * items , ** options ) if not(a) and b not  in(1 ,) else{{ 'a' :[ ] }}
total = a + \\
   b
if a : relu()
elif b:

\t  gelu()
\t  # in the body
# before else
else :
  pass
for i ,(a,b) in enumerate( pairs ) :
        n+=1
x = x + attention(h, heads, {LONG})
x = x + attention(h, heads, {LONG}, more_than_fits_on_a_line=1)
relu(attention(h, heads, {LONG}, rope=1))
table = {{"encoder.layers.*.attention.query": "layers.*.attn.q_proj", "{"long." * 9}key": "k_proj"}}
magic = [1, 2,]
y = (first_branch(x, {LONG}) + second_branch(x, 64) * 2)
z = f(  # opening
  a,  # first
      # above
  b
  # closing
  )
def block(x : [B,T,D], mask:[B,T]=None, width = 4): return(x, y)[0]
"""


def tidy(text):
    return formatted(Source(text))


def test_code_that_is_also_python_looks_as_ruff_leaves_it():
    command = [sys.executable, "-m", "ruff", "format", "--isolated", "--line-length=110", "-"]
    ruffs = subprocess.run(command, input=PYTHON, capture_output=True, text=True, check=True).stdout
    assert tidy(PYTHON) == ruffs.replace("\n\n\n", "\n\n")


@pytest.mark.parametrize(
    ("messy", "neat"),
    [
        ("input  ids :int64 [B,T]", "input ids: int64[B, T]\n"),
        ("output:[B,_]\noutput   y\ndtype :float16", "output: [B, _]\noutput y\ndtype: float16\n"),
        (
            "weights  gpt2:{'wte':'wte',\n'h':t('h')}",
            'weights gpt2: {\n    "wte": "wte",\n    "h": t("h"),\n}\n',
        ),
        ("param  depths=(3,4)", "param depths = (3, 4)\n"),
        ("from 'a.net'import(a as b,c)", 'from "a.net" import (a as b, c)\n'),
        ("swiglu@1 (96)@w", "swiglu@1(96) @ w\n"),
        ("\n\n  relu()\n\n\n\n  relu()  \n\n", "relu()\n\nrelu()\n"),
        ("", ""),
        ("  #only", "# only\n"),
        ("a=1\n# about f\ndef f(x):\n relu()\nf()", "a = 1\n\n# about f\ndef f(x):\n    relu()\n\nf()\n"),
        ("m = [1,0,\n     0,1]", "m = [\n    1, 0,\n    0, 1,\n]\n"),
        ("y = (a +\n b)", "y = (\n    a\n    + b\n)\n"),
        ("relu(\n)", "relu()\n"),
    ],
)
def test_the_style(messy, neat):
    assert tidy(messy) == neat


@pytest.mark.parametrize(
    "text",
    [
        "attention(\n    h, heads,\n    causal=True, rope=True,  # a decoder\n)\n",
        "linear(\n    64, bias=False\n)\n",
        'weights: {\n    "c_fc": "up", "c_proj": "down",\n}\n',
        f"linear(64)  # {'a long remark ' * 10}ends\n",
        f'assert max(a, b) > 1, "{"a long message " * 8}"\n',
        "sizes = [ 1,   10,\n         100, 1000]  # fmt: skip\n",
    ],
)
def test_the_writers_layout_is_kept(text):
    assert tidy(text) == text


def test_a_row_that_has_grown_too_long_spills_onto_the_next_line():
    lines = tidy(f"f(\n    a,\n    {LONG}, {LONG.upper()},\n)").splitlines()
    assert [line.count(",") for line in lines] == [0, 1, 6, 4, 0]


def test_a_silenced_warning_stays_silenced():
    text = "input x: [B, 3, 9, 9]\nmax_pool(1); conv(4, 2, stride=2); relu()"
    assert codes(text) == ["W_DROPPED"]
    assert codes(tidy(text + "  # allow: W_DROPPED")) == []


def test_long_and_deep_expressions_do_not_exhaust_the_stack():
    assert tidy("x = " + "+".join("a" * 5000)) == "x = " + " + ".join("a" * 5000) + "\n"
    deep = "f(a + " * 99 + "x" + ")" * 99
    assert "".join(tidy(deep).split()) == "".join(deep.split())
