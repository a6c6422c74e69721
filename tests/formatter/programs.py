"""Hypothesis strategies for programs that parse and are laid out badly."""

from hypothesis import strategies as st

from netdsl.diagnostics.source import Source, Span
from netdsl.syntax import tree
from netdsl.syntax.parser import parse

NAMES = st.sampled_from(["x", "B", "input", "größe", "a_rather_long_name_for_a_width", "kv_heads", "w" * 45])
NUMBERS = st.sampled_from(["0", "64", "1_000", "0Xff", "0b11", "1.", ".5", "1.E+3", "1e-5", "2.5"])
STRINGS = st.sampled_from(
    [
        '"a"',
        "'b'",
        "''",
        "'#'",
        r"'it\'s'",
        r"'\\'",
        "'\"('",
        "'''a\n  b'''",
        '"""x\n"""',
        f'"{"long " * 14}"',
    ]
)
SIGNS = st.sampled_from(
    ["+", "-", "*", "/", "//", "%", "@", "**", "<", "==", "and", "or", "not in", "is not"]
)
COMMENTS = ["# note", "#tight", "#  it's (odd  ", "#", "# \\"]


def joined(*parts):
    """Concatenates words and strategies of lists of words."""
    strategies = [st.just(part.split()) if isinstance(part, str) else part for part in parts]
    return st.tuples(*strategies).map(lambda lists: [word for words in lists for word in words])


def one(words):
    return words.map(lambda word: [word])


@st.composite
def listed(draw, items, least=0):
    words = [word for item in draw(st.lists(items, min_size=least, max_size=5)) for word in [*item, ","]]
    return words if draw(st.integers(0, 3)) == 3 else words[:-1]


def compound(inner):
    grouped = joined("(", inner, ")")
    operand = one(NAMES | NUMBERS) | grouped
    bound = st.just([]) | inner
    keywords = st.sampled_from([[], ["k"], ["k", "bias"]]).flatmap(
        lambda keys: joined(*(joined(f", {key} =", inner) for key in keys))
    )
    call = joined(one(NAMES | st.just("swiglu@1")), "(", listed(inner | joined("*", inner)), ")")
    chain = st.lists(joined(SIGNS.map(str.split), operand | call), min_size=1, max_size=4)
    return st.one_of(
        call,
        joined(one(NAMES), "(", inner, keywords, ")"),
        joined(operand | call, chain.flatmap(lambda links: joined(*map(st.just, links)))),
        joined(one(st.sampled_from(["-", "+", "not"])), operand),
        joined(operand, "if", operand, "else", inner),
        joined("(", listed(inner), ")"),
        joined("[", listed(inner), "]"),
        joined("{", listed(joined(inner, ":", inner)), "}"),
        joined(operand, "[", listed(inner | joined(bound, ":", bound) | joined(bound, ": :", bound), 1), "]"),
        joined(operand, ". shape"),
    )


ATOMS = one(NAMES | NUMBERS | STRINGS | st.sampled_from(["None", "True", "..."]))
EXPRESSIONS = st.recursive(ATOMS, compound, max_leaves=14)
SIMPLE = st.one_of(
    EXPRESSIONS,
    joined(listed(one(NAMES), 1), "=", listed(EXPRESSIONS, 1)),
    joined(one(NAMES), one(st.sampled_from(["+=", "//=", "**="])), EXPRESSIONS),
    joined("assert", EXPRESSIONS, ",", one(STRINGS)),
    joined("pass ;", EXPRESSIONS),
)
DECLARATIONS = st.one_of(
    joined("input x :", EXPRESSIONS),
    joined("output : [", listed(EXPRESSIONS), "]"),
    joined("param", one(NAMES), "=", EXPRESSIONS),
    joined("output features"),
    joined("weights hub : {", listed(joined(one(STRINGS), ":", EXPRESSIONS)), "}"),
    joined("from 'a.net' import (", listed(one(NAMES) | joined("a as b"), 1), ")"),
)
HEADERS = st.one_of(
    joined("def f ( x : [ B , D ] , y : [ B ] = None , z =", EXPRESSIONS, ") :"),
    joined("for", listed(one(NAMES) | joined("[", listed(one(NAMES), 1), "]"), 1), "in", EXPRESSIONS, ":"),
    joined("if", EXPRESSIONS, ":"),
)


def scattered(words, random):
    """The words of one logical line, with any of the gaps that the grammar allows between them."""
    text, depth, mess = "", 0, random.choice([0, 0.05, 0.4])
    for word, following in zip(words, [*words[1:], None], strict=True):
        depth += (word in ("(", "[", "{")) - (word in (")", "]", "}"))
        gaps = ["  ", "\t", " \\\n"]
        if depth:
            gaps += ["\n", "\n\n   ", f" {random.choice(COMMENTS)}\n", f"\n{random.choice(COMMENTS)}\n"]
        if following is None or word == "swiglu@1":
            text += word
        elif random.random() < mess:
            text += word + random.choice(gaps)
        else:
            text += word + ("" if {word, following} & set("()[]{},:") and random.random() < 0.5 else " ")
    return text


def with_remarks(line, indent, random):
    above = random.choice(
        ["", "", "\n", " \n\n\n", f"{' ' * random.randrange(9)}{random.choice(COMMENTS)}\n"]
    )
    return f"{above}{indent}{line}{random.choice(['', '', '  ', random.choice(COMMENTS)])}\n"


@st.composite
def programs(draw, indent="", depth=0):
    random, text = draw(st.randoms(use_true_random=True)), ""
    for _ in range(draw(st.integers(1, 3))):
        form = draw(st.sampled_from(["simple", "declaration", "one line", "nested"][: 4 if depth < 2 else 1]))
        if form == "nested":
            text += with_remarks(scattered(draw(HEADERS), random), indent, random)
            text += draw(programs(indent + random.choice([" ", "    ", "\t"]), depth + 1))
        else:
            simple = DECLARATIONS if form == "declaration" and not depth else SIMPLE
            words = draw(joined(HEADERS, SIMPLE) if form == "one line" else simple)
            text += with_remarks(scattered(words, random), indent, random)
    return text


def meaning(text):
    """The syntax tree without its positions."""

    def bare(node):
        if isinstance(node, tree.Literal):
            return repr(node.value)
        if isinstance(node, tuple | list):
            return type(node).__name__, [bare(part) for part in node if not isinstance(part, Span)]
        return node

    program = parse(Source(text))
    assert [error.message for error in program.errors] == []
    return bare(program.body)
