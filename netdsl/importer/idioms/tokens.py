"""What turns an image or ids into a sequence: patches, a class token and positions or time steps."""

from netdsl.importer.idioms.angles import angles_of, base_of, is_table
from netdsl.importer.idioms.elements import Reader
from netdsl.importer.idioms.layouts import MOVES, VIEWS, Layout, View, again, swapped
from netdsl.importer.idioms.matching import add_layer, depends_on_input, is_private, on, options, per_axis
from netdsl.importer.rewriting import Readers, either_order, made_by
from netdsl.importer.trace import Node, Value, substituted
from netdsl.shapes.dims import product


@on("permute", "reshape")
def patch_embed(node: Node, readers: Readers) -> Value | None:
    view = View.through(node.outputs[0], *MOVES)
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
    view = View.through(token, *MOVES, "expand")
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
        table = made_by(View.through(rows, *VIEWS).source, "weight", "embedding")
        if table is None or x.shape != result.shape or x.dtype != x.trace.dtype or 1 in x.shape[1:]:
            continue
        reader = Reader(x.trace)
        _, token, feature = index = reader.index(x.shape)
        element = reader.element(reader.read(rows, index))
        if element is None or element.value.node is not table or not depends_on_input(x):
            continue
        if table.op == "weight":
            *leading, rows_held, width = 1, *element.value.shape
            is_by_position = element.at[-2:] == (token, feature) and product(leading) == 1
            if is_by_position and width == x.shape[2]:
                weights = {"weight": table.weights[""]._replace(is_reshaped=element.value.rank != 2)}
                return add_layer(node, "pos_embed", weights, x, rows_held)
            continue
        ids, rows_held, width = table.args[:3]
        first = reader.read(ids, element.at[:-1])
        first = first - token if first is not None else None
        if not isinstance(first, int) or first < 0 or element.at[-1] != feature or width != x.shape[2]:
            continue
        # The row of `padding_idx` gets no gradient.
        if first == 0 and "padding_idx" not in table.keywords:
            with x.trace.at(node, table.call):
                return node.outputs[0].trace.add_layer("pos_embed", table.weights, x, rows_held)
        with x.trace.at(table):
            found = again(table, {ids: x.trace.add("arange", first, x.shape[1] + first)})
        return node.outputs[0].trace.add("+", *substituted(node.args, {rows: found}))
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
            if not angles or angles.position not in leading or (base := base_of(angles)) is None:
                continue
            keywords = {"max_period": base, "interleaved": is_interleaved}
            axis = leading.index(angles.position)
            return swapped(swapped(x, axis, 1).then("sinusoidal_positions", **keywords), axis, 1)
    return None


@on("concat")
def sinusoidal_embed(node: Node, readers: Readers) -> Value | None:
    """The sines and cosines of one number for each example, such as a diffusion model's time step."""
    result = node.outputs[0]
    if [part.op for part in node.args] not in (["sin", "cos"], ["cos", "sin"]) or result.rank != 2:
        return None
    sines, cosines = sorted(node.args, key=lambda part: part.op == "cos")
    pairs = sines.shape[1]
    if not isinstance(pairs, int) or result.shape[1] != 2 * pairs or result.dtype != result.trace.dtype:
        return None
    reader = Reader(result.trace)
    example, pair = index = reader.index(sines.shape)
    angles = angles_of(reader, reader.read(cosines, index), reader.read(sines, index), pair, pairs)
    element = reader.element(angles.position) if angles else None
    steps = reader.spread(element, (example,)) if element else None
    if not (angles and steps) or steps.shape != result.shape[:1] or (base := base_of(angles)) is None:
        return None
    found = steps.then("sinusoidal_embed", 2 * pairs, max_period=base)
    return found if node.args[0] is sines else found.then("roll", pairs, 1)
