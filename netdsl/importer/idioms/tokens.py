"""What turns an image or ids into a sequence: patches, a class token and positions."""

from netdsl.importer.idioms.angles import angles_of, frequency_options, is_table
from netdsl.importer.idioms.elements import Reader
from netdsl.importer.idioms.layouts import VIEWS, Layout, View, is_move, swapped
from netdsl.importer.idioms.matching import (
    add_layer,
    depends_on_input,
    either_order,
    given,
    holder,
    is_private,
    made_by,
    on,
    options,
    per_axis,
)
from netdsl.importer.rewriting import Readers
from netdsl.importer.trace import Node, Value
from netdsl.shapes.dims import product


@on("permute", "reshape")
def patch_embed(node: Node, readers: Readers) -> Value | None:
    view = View.of(node.outputs[0], is_move)
    conv, layout = made_by(view.source, "conv"), view.layout
    if conv is None or layout is None or list(conv.weights) != ["weight", "bias"]:
        return None
    x, settings = conv.args[0], options(conv)
    batch, channels, height, width = Layout.whole(view.source).axes
    patch = settings["kernel_size"]
    wanted = {"stride": per_axis(patch, 2), "padding": (0, 0), "dilation": (1, 1), "groups": (1, 1)}
    if layout.axes != (batch, height + width, channels) or any(
        per_axis(settings[name], 2) != wanted[name] for name in wanted
    ):
        return None
    # The convolution drops what is left over, but the layer would refuse it.
    covered = [count * size for count, size in zip(view.source.shape[2:], per_axis(patch, 2), strict=True)]
    if tuple(map(x.trace.solver.final, covered)) != x.shape[2:] or per_axis(patch, 2) == (1, 1):
        return None
    if not is_private(node, readers, x):
        return None
    with x.trace.at(node, conv.call):
        return node.outputs[0].trace.add_layer(
            "patch_embed", conv.weights, x, view.source.shape[1], patch, in_channels=x.shape[1]
        )


@on("concat")
def cls_token(node: Node, readers: Readers) -> Value | None:
    if len(node.args) != 2 or node.keywords["axis"] != 1 or node.outputs[0].rank != 3:
        return None
    token, x = node.args
    view = View.of(token, lambda step: is_move(step) or step.op == "expand")
    weight, width = made_by(view.source, "weight"), x.shape[2]
    if weight is None or token.shape[1] != 1 or view.source.shape[-1:] != (width,) or not depends_on_input(x):
        return None
    if product(view.source.shape) != width or not (layout := view.layout) or layout.axes[2][0].axis is None:
        return None
    stored = weight.weights[""]._replace(is_reshaped=view.source.rank != 3)
    return add_layer(node, "cls_token", {"weight": stored}, x)


@on("+")
def pos_embed(node: Node, readers: Readers) -> Value | None:
    result = node.outputs[0]
    for x, rows in either_order(node) if len(node.inputs) == 2 and result.rank == 3 else ():
        table = made_by(View.of(rows, lambda step: step.op in VIEWS).source, "weight", "embedding")
        if table is None or x.shape != result.shape or x.dtype != x.trace.dtype or 1 in x.shape[1:]:
            continue
        reader = Reader(x.trace)
        _, token, feature = index = reader.index(x.shape)
        element = reader.element(reader.read(rows, index))
        if element is None or element.value.node is not table or not depends_on_input(x):
            continue
        if table.op == "weight":
            shape, stored = element.value.shape, table.weights[""]
            is_by_position = (
                element.at == (*[0] * (len(shape) - 2), token, feature) and product(shape[:-2]) == 1
            )
        else:
            shape, stored = tuple(table.args[1:3]), table.weights["weight"]
            # The row of `padding_idx` gets no gradient.
            is_by_position = element.at[-1] == feature and "padding_idx" not in table.keywords
            is_by_position &= reader.read(table.args[0], element.at[:-1]) == token
        if not is_by_position or shape[-1] != x.shape[2]:
            continue
        weights = {"weight": stored._replace(is_reshaped=len(shape) != 2)}
        with x.trace.at(node, table.call if table.op == "embedding" else holder(node, weights)):
            return node.outputs[0].trace.add_layer("pos_embed", weights, x, shape[-2])
    return None


@on("+")
def sinusoidal_positions(node: Node, readers: Readers) -> Value | None:
    result = node.outputs[0]
    for x, table in either_order(node) if len(node.inputs) == 2 and result.rank == 3 else ():
        pairs = x.shape[-1] // 2 if x.shape == result.shape else None
        if not isinstance(pairs, int) or x.shape[-1] != 2 * pairs or not is_table(table) or is_table(x):
            continue
        reader = Reader(x.trace)
        leading, pair = reader.index(x.shape[:-1]), reader.variable(pairs)
        for is_interleaved, places in ((True, (2 * pair + 1, 2 * pair)), (False, (pair + pairs, pair))):
            cos, sin = (reader.read(table, (*leading, place)) for place in places)
            angles = angles_of(reader, cos, sin, pair, pairs)
            found = frequency_options(angles.frequencies, angles.gain) if angles else None
            if not angles or found is None or found.keys() - {"theta"} or angles.position not in leading:
                continue
            keywords = given(max_period=found.get("theta"), interleaved=None if is_interleaved else False)
            axis = leading.index(angles.position)
            return swapped(swapped(x, axis, 1).then("sinusoidal_positions", **keywords), axis, 1)
    return None
