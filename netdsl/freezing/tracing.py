"""Flattens a model into one list of torch calls, which the passes then edit."""

from typing import Any

from torch import fx, nn

from netdsl.graph.graph import Graph
from netdsl.graph.nodes import layers_in
from netdsl.operators.registry import is_built_in


def is_bare(module: nn.Module) -> bool:
    """Whether calling it does nothing but run its class's `forward`."""
    return not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def kind_of(module: nn.Module) -> type:
    """A generated subclass that computes what one of torch's classes does names it as `same_as`."""
    kind: type = vars(type(module)).get("same_as", type(module))
    return kind


class Program:
    """An fx graph whose module calls hold their modules, so that a pass can give each call its own."""

    def __init__(self, graph: fx.Graph, root: nn.Module, ranks: dict[str, int]) -> None:
        self.graph, self.root = graph, root
        #: The rank of each layer's result, by its path.
        self.ranks = ranks
        self.modules = {
            node: root.get_submodule(node.target) for node in graph.nodes if node.op == "call_module"
        }

    def module(self, node: Any, *kinds: type) -> Any:
        """The module that a node calls, if it is exactly of one of these classes and has no hooks."""
        module = self.modules.get(node) if isinstance(node, fx.Node) else None
        return module if module is not None and kind_of(module) in kinds and is_bare(module) else None

    def constant(self, node: Any) -> Any:
        """The number or weight that an argument stands for, or None."""
        if isinstance(node, fx.Node):
            path, _, name = str(node.target).rpartition(".")
            return getattr(self.root.get_submodule(path), name) if node.op == "get_attr" else None
        return node if type(node) in (int, float) else None

    def replace(self, node: fx.Node, by: fx.Node) -> None:
        node.replace_all_uses_with(by)
        self.graph.erase_node(node)

    def call(self, module: nn.Module, *args: Any) -> fx.Node:
        """Adds a call of a module that the model did not have."""
        node = self.graph.create_node("call_module", type(module).__name__, args)
        self.modules[node] = module
        return node

    def part(self, source: fx.Node, nodes: list[fx.Node]) -> nn.Module:
        """A module that runs these nodes, of which only `source` is read from outside."""
        part = Program(fx.Graph(), self.root, self.ranks)
        copies = {source: part.graph.placeholder("x")}
        for node in nodes:
            copies[node] = part.graph.node_copy(node, copies.__getitem__)
            if node in self.modules:
                part.modules[copies[node]] = self.modules[node]
        part.graph.output(copies[nodes[-1]])
        return part.finished()

    def is_foreign(self, node: fx.Node) -> bool:
        """Whether it calls a plugin, a hook or the user's layer, which may do anything with its inputs."""
        if node not in self.modules:
            return False
        known = ("torch.nn.", "netdsl.", type(self.root).__module__)
        return node.meta.get("is_plugin", False) or not all(
            is_bare(module)
            and type(module).__module__.startswith(known)
            and not getattr(module, "inplace", False)
            for module in self.modules[node].modules()
        )

    def finished(self) -> nn.Module:
        """It holds only what is still used."""
        held: dict[str, Any] = {}
        for node in list(self.graph.nodes):
            if node.op == "get_attr" and not node.users:
                self.graph.erase_node(node)
            elif node.op in ("call_module", "get_attr"):
                value = self.modules[node] if node.op == "call_module" else self.constant(node)
                node.target = f"{node.name}_layer"
                held[node.target] = value
            elif getattr(node.target, "__module__", "").startswith("netdsl"):
                # Unpickling traces the code again, and must not look inside these functions.
                node.meta["is_wrapped"] = True
        self.graph._tracer_cls = None
        return fx.GraphModule(held, self.graph)


class _Tracer(fx.Tracer):
    def __init__(self, generated: str, foreign: set[str]) -> None:
        super().__init__()
        self.generated, self.foreign = generated, foreign

    def is_leaf_module(self, module: nn.Module, path: str) -> bool:
        """Only code that netdsl wrote is opened. Its subclasses of torch's layers stay whole, as those do."""
        extends_torch = any(cls.__module__.startswith("torch.") for cls in type(module).__mro__[:-2])
        is_ours = type(module).__module__ == self.generated and path not in self.foreign
        return extends_torch or not is_ours or not is_bare(module)


def trace(model: nn.Module, graph: Graph) -> Program | None:
    """None if the model as a whole has hooks, or holds code that cannot be followed."""
    layers = dict(layers_in(graph.root, repeats=False))
    foreign = {path for path, layer in layers.items() if not is_built_in(type(layer.operator))}
    if not is_bare(model):
        return None
    try:
        traced = _Tracer(type(model).__module__, foreign).trace(model)
    except Exception:
        if not foreign:
            raise
        return None
    for node in traced.nodes:
        node.meta["is_plugin"] = node.op == "call_module" and node.target in foreign
    return Program(traced, model, {path: len(layer.types[0].shape) for path, layer in layers.items()})
