"""Hints for Graphviz: which arrows to keep straight, where titles go, and where a network bends into a U."""

from itertools import pairwise
from typing import NamedTuple

from netdsl.tools.pictures.picture import Arrow, Box, Cluster, Item, Picture, boxes_in, depths


class Layout(NamedTuple):
    #: For each box, the one that it stands in line with.
    follows: dict[Box, Box]
    #: The boxes on the way back up a U, and the arrows that cross it.
    rising: set[Box]
    rungs: list[Arrow]


def with_entrances(picture: Picture) -> Picture:
    """Starts every cluster with a point on its way in. A title beside that point is crossed by no arrow."""
    incoming: dict[Box, list[Arrow]] = {box: [] for box in boxes_in(picture.items)}
    for arrow in picture.arrows:
        incoming[arrow.target].append(arrow)

    def entered(item: Item) -> Item:
        if not isinstance(item, Cluster):
            return item
        items = list(map(entered, item.items))
        # No arrow leads to a weight or a constant.
        first = next((box for box in boxes_in(items) if incoming[box]), None)
        if first is None:
            items.insert(0, entrance := Box(len(incoming), "entrance", []))
            incoming[entrance] = []
        elif first is not items[0] or first.form != "fork":
            entrance = Box(len(incoming), "entrance", [])
            arrow = incoming[first][0]
            incoming[first][0] = Arrow(entrance, first, is_skip=arrow.is_skip)
            incoming[entrance] = [arrow._replace(target=entrance)]
            items.insert(0, entrance)
        return item._replace(items=items)

    items = list(map(entered, picture.items))
    return picture._replace(items=items, arrows=[arrow for box in boxes_in(items) for arrow in incoming[box]])


def layout(picture: Picture) -> Layout:
    depth = depths(picture.arrows)
    # A box continues the line of its latest input, unless a box that leads further does.
    latest = {a.target: a.source for a in picture.arrows[::-1] if depth[a.target] == depth[a.source] + 1}
    reach = dict(depth)
    for box in sorted(latest, key=depth.__getitem__, reverse=True):
        reach[latest[box]] = max(reach[latest[box]], reach[box])
    leads = {latest[box]: box for box in sorted(latest, key=reach.__getitem__)}
    follows = {box: before for before, box in leads.items()}
    if not (rungs := _rungs(picture, depth)):
        return Layout(follows, set(), [])
    turn = (depth[rungs[0].source] + depth[rungs[0].target]) // 2
    rungs += [arrow for arrow in picture.arrows if depth[arrow.source] == turn]
    return Layout(follows, {box for box in depth if depth[box] > turn}, rungs)


def _rungs(picture: Picture, depth: dict[Box, int]) -> list[Arrow]:
    """The skips from the innermost out, if the network is one line of boxes under several nested skips."""
    skips = [arrow for arrow in picture.arrows if depth[arrow.target] > depth[arrow.source] + 1]
    is_line = len(picture.items) == len(depth) == len(set(depth.values()))
    if len(skips) < 2 or not is_line or not all(isinstance(item, Box) for item in picture.items):
        return []
    is_nested = all(
        depth[outer.source] < depth[inner.source] and depth[inner.target] < depth[outer.target]
        for inner, outer in pairwise(skips)
    )
    return skips if is_nested else []
