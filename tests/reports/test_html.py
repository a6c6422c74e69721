import re
from pathlib import Path
from xml.etree import ElementTree

import netdsl

GPT2 = Path(__file__).parents[2] / "examples" / "gpt2.net"


def shown(network):
    page = ElementTree.fromstring(network._repr_html_())
    return page, [[cell.text or "" for cell in line] for line in page.iter("tr") if len(line) > 1]


def test_it_has_the_cells_of_the_printed_table():
    network = netdsl.load(GPT2)
    page, lines = shown(network)
    printed = str(network).split("\n")
    assert [[cell.strip() for cell in line[:5]] for line in lines] == [
        re.split("  +", line) for line in printed[1:-3] if "  " in line
    ]
    text = "".join(page.itertext())
    assert all(line in text for line in (printed[0], "Parameters: 124,439,808", "Requires: T <= 1024"))


def test_each_row_has_its_parameters():
    counts = {line[1]: line[5] for line in shown(netdsl.load(GPT2))[1]}
    assert counts["wpe"] == f"{1024 * 768:,}"
    assert counts["h.0-11"] == f"{12 * 768**2 + 13 * 768:,} each"
    assert counts["  attn"] == f"{4 * 768**2 + 4 * 768:,}"
    assert counts["n4"] == f"{50257 * 768:,} (tied)"


def test_a_network_without_layers_has_only_headings():
    page, lines = shown(netdsl.loads("input: [B, 3]"))
    assert len(lines) == 1
    assert "Requires" not in "".join(page.itertext())


def test_only_a_long_table_scrolls():
    tables = [netdsl.loads("input: [B, 3]\n" + "relu()\n" * layers)._repr_html_() for layers in (3, 100)]
    assert ["max-height" in table for table in tables] == [False, True]
