"""Assembles the generated file."""

import re
from collections.abc import Iterator
from typing import Any

from netdsl.analysis.merging import merge_variants
from netdsl.codegen.attributes import assignment, attribute
from netdsl.codegen.causal_check import across_variants, require_causal, stepped_graph
from netdsl.codegen.chunked_loss import reserve_chunked_loss
from netdsl.codegen.classes import FileContext, ModuleClass, must_be_left_out
from netdsl.codegen.generation import GenerationWriter, copy_helpers
from netdsl.codegen.guards import FreeSizes, guard_function
from netdsl.codegen.header import build_flags, docstring, escaped
from netdsl.codegen.library import STOCK, Library, support
from netdsl.codegen.recompute import recompute_lines
from netdsl.codegen.stamp import stamped
from netdsl.codegen.weights import WeightLines
from netdsl.codegen.wrapping import indented, wrapped
from netdsl.diagnostics.render import plain
from netdsl.evaluator.options import Options
from netdsl.ir.graph import Graph
from netdsl.ir.names import BUILTINS, RESERVED, Namespace, camel_case, identifier, is_automatic
from netdsl.ir.nodes import Arm, Block, Branch, Value
from netdsl.ir.walking import calls_in, layers_in
from netdsl.operators.lowering import Lowering
from netdsl.reports.table import table

_GUARD = "check_inputs"
_TABLE = "TABLE"


def check_class_name(name: str) -> None:
    taken = {*RESERVED, *BUILTINS, *STOCK, _GUARD, _TABLE}
    if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) or name in taken:
        raise ValueError(f"{name!a} cannot be the name of the generated class")


def python_source(
    graph: Graph,
    options: Options,
    class_name: str,
    *,
    generate: bool,
    optimize: bool,
    traceable: bool = False,
) -> str:
    """If `traceable`, `torch.fx` leaves the optional inputs out by itself, without `concrete_args`."""
    check_class_name(class_name)
    library = Library(Namespace({class_name, _GUARD, _TABLE}))
    merged = merge_variants(graph)
    stepped = stepped_graph(graph)
    stepping = across_variants(require_causal(stepped), graph, merged) if generate else None
    file = FileContext(merged, library, stepping, optimize)
    file.defaults = {graph.inputs[name] for name in graph.optional}
    # A model that netdsl builds has `runtime.training` for this.
    file.chunks_losses = optimize and not traceable
    # Copied code keeps its names, so it takes them before the program's blocks and variables do.
    targets = []
    operations = dict.fromkeys(layer for _, layer in layers_in(merged.root))
    for operation in operations:
        for target in _targets(file.template(operation).code):
            library.name(target, operation.operator.folder)
            targets.append(target)
    recompute = recompute_lines(library, targets) if optimize else []
    if file.chunks_losses:
        reserve_chunked_loss(library, merged.root)
    file.helpers = copy_helpers(library, graph, stepped, stepping) if stepping else {}
    groups: dict[int, dict[Block, bool]] = {}
    _group(merged.root, merged.root, False, file, groups)
    if file.defaults:
        _hand_on_none(merged.root, file.defaults, file)
    if file.defaults and traceable:
        file.helpers["unless_traced"] = support(library, "unless_traced")
    may_be_none = file.optional_inputs or file.defaults
    if may_be_none and any(must_be_left_out(layer, port) for layer in operations for port in layer.ports):
        file.helpers["without_none"] = support(library, "without_none")
    names = _class_names(groups, library.namespace)
    sections = []
    for number in sorted(groups):
        blocks = groups[number]
        has_cache = stepping is not None and stepping.needs_cache(next(iter(blocks)))
        module = ModuleClass(names[number], list(blocks), any(blocks.values()), file, has_cache=has_cache)
        file.classes[number] = module
        constructor, forward = module.constructor_lines(), module.forward_lines()
        constructor += [f"self.{name} = {name}" for name in module.columns.stored]
        sections.append(_class(module, library.stock("nn.Module"), constructor, forward))
    sections += _model(graph, stepped, ModuleClass(class_name, [merged.root], False, file), recompute)
    flags = build_flags(graph, options, class_name, generate, optimize)
    head = f"{docstring(graph, flags, library.packages)}\n\n{library.import_lines()}"
    summary = "\n".join(map(escaped, plain(table(graph)).split("\n")))
    code = ["\n".join(part for line in section for part in wrapped(line)) for section in sections]
    return stamped(
        "\n\n\n".join([f'{head}\n\n{_TABLE} = """\\\n{summary}"""', *library.definitions, *code]) + "\n"
    )


def _targets(code: Any) -> Iterator[Any]:
    if isinstance(code, Lowering):
        if code.form in ("new", "call", "reference"):
            yield code.target
        for part in (*code.args, *(value for _, value in code.keywords)):
            yield from _targets(part)


def _group(
    block: Block, model: Block, is_shared: bool, file: FileContext, groups: dict[int, dict[Block, bool]]
) -> None:
    """Sorts the calls under a block by likeness, noting which of them run under a shared instance.

    The block runs the code of `model`, which is itself unless it leaves out optional inputs.
    """
    for call, twin in zip(calls_in(block.body), calls_in(model.body), strict=True):
        if (own := file.callees.of(call)) and (callee := file.callees.of(twin)):
            number = file.likeness.of_block(callee.model)
            group = groups.setdefault(number, {})
            under_shared = is_shared or call.shared is not None
            slots = callee.slots if call is twin else file.callees.slots(own.block, callee.model)
            file.optional_inputs.update((number, at) for at, slot in enumerate(slots) if slot is None)
            # The model comes first, as a group's first block gives the structure.
            for member in (callee.model, own.block):
                if member not in group or under_shared > group[member]:
                    group[member] = under_shared
                    _group(member, callee.model, under_shared, file, groups)


def _hand_on_none(block: Block, optional: set[Value], file: FileContext) -> None:
    """Notes the parameters of the blocks inside that may be passed an `optional` one of this block."""
    pending = [(block.branch or Arm(block.body, block.results), optional)]
    for choice, unknown in pending:
        if isinstance(choice, Branch):
            pending += [(choice.absent, unknown), (choice.given, unknown - {choice.tested})]
            continue
        for call in calls_in(choice.body):
            if callee := file.callees.of(call):
                slots = [
                    at for at, slot in enumerate(callee.slots) if slot is None or call.inputs[slot] in unknown
                ]
                file.optional_inputs.update((file.likeness.of_block(callee.model), at) for at in slots)
                if slots:
                    _hand_on_none(callee.model, {callee.model.parameters[at] for at in slots}, file)


def _class_names(groups: dict[int, dict[Block, bool]], namespace: Namespace) -> dict[int, str]:
    """A block whose calls run different layers has a class for each form, named after what it adds."""
    blocks = {number: next(iter(group)) for number, group in groups.items()}
    names: dict[int, str] = {}
    plainest: dict[str, Block] = {}
    for number, block in sorted(blocks.items(), key=lambda item: len(item[1].members)):
        name = camel_case(block.name)
        name = f"{name}Block" if name in BUILTINS else name
        common = {call.name for call in plainest.setdefault(block.name, block).members}
        added = [
            call.name for call in block.members if call.name not in common and not is_automatic(call.name)
        ]
        variant = f"{name}With{camel_case(added[0])}" if added else name
        wishes = [variant, f"{name}Block"] if plainest[block.name] is block else [variant]
        names[number] = namespace.claim(*wishes, separator="")
    return names


def _class(
    module: ModuleClass, base: str, constructor: list[str], forward: list[str], returns: str | None = None
) -> list[str]:
    init_line, forward_line = module.signatures(returns)
    init = [init_line, *indented(["super().__init__()", *constructor]), ""] if constructor else []
    return [f"class {module.name}({base}):", *indented([*init, forward_line, *indented(forward)])]


def _model(graph: Graph, stepped: Graph, model: ModuleClass, recompute: list[str]) -> list[list[str]]:
    library = model.file.library
    weights = WeightLines(graph, library)
    inits, freezes = weights.inits(), weights.freezes()
    reset = [
        f"{support(library, 'reset_submodules')}({', '.join(['self', *map(attribute, graph.externs)])})",
        *weights.owner_resets(),
    ]
    base = support(library, "TiedModule") if graph.ties else library.stock("nn.Module")
    model.columns.free_variables = FreeSizes(
        graph, model.tensors, model.locals, model.columns.sizes.__setitem__
    )

    constructor = model.constructor_lines(without=graph.externs) + weights.ties()
    if graph.dtype != "float32":
        constructor.append(f"self.to({library.stock(f'torch.{graph.dtype}')})")
    initialize = ["self._initialize()"] if inits else []
    constructor += initialize + freezes + recompute
    describe = support(library, "describe_layers")
    # They come last, so that nothing above converts or resets them.
    arguments = Namespace(library.namespace.taken)
    model.supplied = [arguments.claim(identifier(name)) for name in graph.externs]
    constructor += map(assignment, graph.externs, model.supplied)
    constructor.append(f"self._as_built = {describe}(self)")
    optional = [model.tensors[graph.inputs[name]] for name in graph.optional]
    keys = [list(each.outputs) for each in graph.graphs]
    unless_traced = model.file.helpers.get("unless_traced")
    forward = [f"{name} = {unless_traced}({name})" for name in optional if unless_traced]
    forward += [f"{_GUARD}({', '.join(model.tensors.values())})", *model.forward_lines(keys)]
    returns = dict.fromkeys("dict[str, Tensor]" if len(names) > 1 else "Tensor" for names in keys)
    lines = _class(model, base, constructor, forward, " | ".join(returns))
    stepping = model.file.stepping
    generation = GenerationWriter(graph, stepped, stepping, model, _GUARD) if stepping else None
    methods = {
        **(generation.methods() if generation else {}),
        "reset_parameters(self) -> None": reset + initialize,
        "_initialize(self) -> None": inits,
        "__repr__(self) -> str": [
            'dtypes = ", ".join(sorted({str(weight.dtype) for weight in self.parameters()}))',
            f"return {_TABLE} if {describe}(self) == self._as_built else "
            + 'f"{super().__repr__()}  {dtypes}"',
        ],
    }
    for signature, body in methods.items():
        if body:
            lines += ["", *indented([f"def {signature}:", *indented(body)])]
    guard = guard_function(graph, _GUARD, model.tensors, library.namespace.taken)
    wrap = f"@{library.stock('torch.fx.wrap')}  # Tracing records the call, as it cannot follow an `if`."
    return [[wrap, *guard], *(generation.functions if generation else []), lines]
