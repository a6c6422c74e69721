"""The printer's promise: the text checks to the same network, is formatted, and prints as itself."""

from netdsl.api import check_source, make_options
from netdsl.diagnostics.source import Source
from netdsl.formatter.program import formatted
from netdsl.ir.verifier import verify
from netdsl.printer.program import print_net


def checked(text, **options):
    return check_source(Source(text), make_options(**options))


def facts(network):
    graph = network.graph
    return {
        "inputs": list(network.inputs.items()),
        "outputs": list(network.outputs.items()),
        "requires": sorted(network.requires),
        "dtype": graph.dtype,
        "weights": list(graph.weights().items()),
        "buffers": list(graph.buffers().items()),
        "settings": (dict(graph.ties), dict(graph.inits), set(graph.frozen)),
        "mappings": [
            (each.name, [rule._replace(span=None) for rule in each.rules]) for each in graph.mappings
        ],
        "warnings": {each.code for each in network.diagnostics},
    }


def round_trip(network, **options):
    """Gives the printed text and its network."""
    text = print_net(network.graph)
    again = checked(text, **options)
    verify(again.graph)
    assert facts(again) == facts(network), text
    for expand in (False, True):
        assert again.table(expand=expand) == network.table(expand=expand), text
    assert formatted(Source(text)) == text
    assert print_net(again.graph) == text
    return text, again
