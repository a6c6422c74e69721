"""A network's picture, for the end of a notebook's cell."""

from netdsl.network import Network
from netdsl.tools.pictures.dot import dot
from netdsl.tools.pictures.drawing import draw as drawn
from netdsl.tools.pictures.graphviz import GraphvizError, render
from netdsl.tools.pictures.mermaid import mermaid


class Drawing:
    """It prints as its Mermaid text."""

    def __init__(self, network: Network, depth: int | None, expand: bool, horizontal: bool) -> None:
        self._picture = drawn(network.variant().graph, expand=expand, depth=depth)
        self._horizontal = horizontal

    def __repr__(self) -> str:
        return mermaid(self._picture, horizontal=self._horizontal)

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, str]:
        try:
            return {"image/svg+xml": render(dot(self._picture, horizontal=self._horizontal), "svg").decode()}
        except GraphvizError:
            # JupyterLab draws Mermaid by itself.
            return {"text/vnd.mermaid": repr(self)}


def draw(
    network: Network, *, depth: int | None = None, expand: bool = False, horizontal: bool = False
) -> Drawing:
    """What `netdsl graph` draws, as an object that a notebook shows."""
    if not isinstance(network, Network):
        raise TypeError(
            f"draw takes a Network, as `load` and `from_torch` give, not {type(network).__name__}"
        )
    return Drawing(network, depth, expand, horizontal)
