"""Records layers as they run: names them, nests them in blocks and loops, and keeps each block closed."""

import keyword
import re
from typing import Any

from netdsl.checker.state import State
from netdsl.checker.values import Call, Instance, describe
from netdsl.diagnostics.diagnostic import Label, Refusal
from netdsl.diagnostics.source import Span
from netdsl.graph.nodes import Block, Node, Shared, Step, Tensor
from netdsl.graph.reserved import MODULE_ATTRIBUTES
from netdsl.syntax import tree

_LONGEST_NAME = 200


class _Claim:
    """Who has a name in a block, and how often it has run."""

    __slots__ = ("iteration", "loop", "namesakes", "node", "runs")

    def __init__(self, node: tree.Expression, loop: object, iteration: object) -> None:
        self.node, self.loop, self.iteration, self.runs = node, loop, iteration, 0
        #: How many shared instances wanted this name too, and were numbered.
        self.namesakes = 0

    def admits(self, node: tree.Expression, scope: "Scope", in_loop: bool) -> bool:
        """Whether a layer may be the next run of this name."""
        if not in_loop or not self.runs:
            return False
        # The branches of an `if` in a loop may share a name, as only one of them runs each time.
        return self.node is node or (self.loop is scope.loop and self.iteration is not scope.body)


class Scope:
    """A block call that is under way."""

    def __init__(self, block: Block, step: Step | None, outer: "Scope | None") -> None:
        self.block, self.step, self.outer = block, step, outer
        self.depth: int = outer.depth + 1 if outer else 0
        #: Whether its weights may be those of an earlier call.
        self.is_shared: bool = bool(outer and step and (outer.is_shared or step.shared))
        self.finished = False
        self.current: Tensor | None = None
        #: The tensor that was current when the statement began.
        self.implicit: Tensor | None = None
        #: The layer that last gave several results.
        self.scattered_by: Span | None = None
        #: Where steps go now: the block's body, or an iteration of `loop`.
        self.body: list[Node] = block.body
        self.loop: tree.For | None = None
        self.numbers: dict[int, str] = {}
        self.claims: dict[str, _Claim] = {}
        #: The numbered name of each `shared(...)` whose variable's name was taken.
        self.renamed: dict[tuple[str, int], str] = {}
        #: The tensors that stand for others across the edge of this block.
        self.imported: dict[Tensor, Tensor] = {}
        self.exported: dict[Tensor, Tensor] = {}


class Tracer:
    def __init__(self, state: State, name: str) -> None:
        self.state = state
        self.scope = Scope(Block(name, "", {}), None, None)
        self.scopes = {self.scope.block: self.scope}
        self.statement = 0

    def begin_statement(self) -> None:
        self.statement += 1
        self.scope.implicit = self.scope.current

    def implicit_input(self, call: Call) -> Tensor:
        scope = self.scope
        if scope.implicit is None:
            related = (Label(scope.scattered_by, "this gives several results"),) if scope.scattered_by else ()
            message = "there is no current tensor for this layer to read"
            raise Refusal("E_ARGUMENT", message, call.node.span, "pass its input by name", related=related)
        return scope.implicit

    def lose_current(self) -> None:
        """After a failure, later layers go on with a tensor about which nothing is known."""
        if self.scope.current:
            self.state.spoil(self.scope.current)
        self.scope.current = Tensor(self.state.vague_type(), self.scope.block)

    def add_step(self, call: Call, name: Any, inputs: list[Tensor], instance: Instance | None) -> Step:
        scope = self.scope
        node = call.node
        automatic = scope.numbers.get(id(node))
        if automatic is None:
            automatic = scope.numbers[id(node)] = f"n{len(scope.numbers)}"
        step = Step(automatic, None, node, scope.block, inputs, self.statement, self.state.frame)
        if instance:
            self._call_instance(step, instance)
        else:
            if name is not None:
                step.name = self._valid_name(name, call.span_of("name")) or automatic
            step.run = self._claim(scope, step.name, node, scope.loop is not None)
            scope.block.members.append(step)
        scope.body.append(step)
        return step

    def _valid_name(self, name: Any, span: Span) -> str | None:
        if not isinstance(name, str):
            refusal = Refusal("E_ARGUMENT", f"`name` takes a string, not {describe(name)}", span)
        elif not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) or len(name) > _LONGEST_NAME:
            rule = "a name is an ASCII letter followed by letters, digits and underscores"
            refusal = Refusal("E_NAME", f"{describe(name)} cannot name a layer", span, rule)
        elif name in MODULE_ATTRIBUTES or keyword.iskeyword(name):
            owner = "a Python keyword" if keyword.iskeyword(name) else "an attribute of every built module"
            refusal = Refusal(
                "E_NAME",
                f"a layer cannot be called `{name}`: that is {owner}",
                span,
                f"call it `{name}_layer`",
            )
        else:
            return name
        self.state.report(refusal.diagnostic, self.state.frame)
        return None

    def _claim(self, scope: Scope, name: str, node: tree.Expression, in_loop: bool) -> int | None:
        """Takes a name in a block, and returns its run count if it is inside loops."""
        claim = scope.claims.get(name)
        if claim is None:
            claim = scope.claims[name] = _Claim(node, scope.loop if in_loop else None, scope.body)
        elif not claim.admits(node, scope, in_loop):
            related = (Label(claim.node.span, f"this is `{name}` already"),)
            refusal = Refusal(
                "E_NAME", f"two layers of one block are called `{name}`", node.span, related=related
            )
            self.state.report(refusal.diagnostic, self.state.frame)
        if not in_loop:
            return None
        claim.node, claim.iteration = node, scope.body
        claim.runs += 1
        return claim.runs - 1

    def _instance_name(self, instance: Instance, owner: Scope) -> str:
        """Its `name=`, or else its variable's name. Instances that pass through one variable are numbered."""
        made = instance.preset
        given = made.keywords.get("name", instance.name)
        name = given is not None and self._valid_name(given, made.span_of("name"))
        if not name:
            return owner.numbers.setdefault(id(made.node), f"n{len(owner.numbers)}")
        free = name
        while "name" not in made.keywords and (claim := owner.claims.get(free)):
            if claim.admits(made.node, owner, instance.in_loop):
                break
            # A list that a loop fills keeps one name, with run counts.
            known = owner.renamed.get((name, id(made.node)))
            if known and known != free and instance.in_loop:
                return known
            owner.claims[name].namesakes += 1
            free = owner.renamed[name, id(made.node)] = f"{name}_{owner.claims[name].namesakes}"
        return free

    def _call_instance(self, step: Step, instance: Instance) -> None:
        owner: Scope = instance.scope
        if owner.finished:
            message = "this shared instance belongs to a block call that has ended"
            self.state.report(
                Refusal("E_NAME", message, step.span, "make it outside and pass it in").diagnostic, step.frame
            )
            owner = self.scope
        if instance.shared is None:
            step.name = self._instance_name(instance, owner)
            step.run = self._claim(owner, step.name, instance.preset.node, instance.in_loop)
            instance.shared = Shared(owner.block, step)
            owner.block.members.append(step)
        step.shared = shared = instance.shared
        step.name, step.run = shared.first.name, shared.first.run
        scope: Scope | None = self.scope
        while scope and scope is not owner and shared not in scope.block.borrowed:
            scope.block.borrowed.append(shared)
            scope = scope.outer

    def enter(self, step: Step, name: str, arguments: dict[str, Any]) -> Scope:
        step.callee = Block(name, f"{step.path}.", arguments)
        self.scope = self.scopes[step.callee] = Scope(step.callee, step, self.scope)
        return self.scope

    def leave(self) -> None:
        assert self.scope.outer is not None
        self.scope.finished = True
        self.scope = self.scope.outer

    def add_parameter(self, scope: Scope, outer: Tensor, name: str | None) -> Tensor:
        assert scope.step is not None
        inner = Tensor(outer.type, scope.block, None, outer)
        inner.name = name
        scope.step.inputs.append(outer)
        scope.block.parameters.append(inner)
        return inner

    def local(self, tensor: Tensor, scope: Scope) -> Tensor:
        """The tensor as a block sees it: taken out of the calls that have ended, and into those under way."""
        while tensor.block is not scope.block and (home := self.scopes[tensor.block]).finished:
            if tensor not in home.exported:
                assert home.step is not None and home.outer is not None
                home.exported[tensor] = Tensor(tensor.type, home.outer.block, home.step, tensor)
                home.block.results.append(tensor)
                home.step.outputs.append(home.exported[tensor])
            tensor = home.exported[tensor]
        if tensor.block is scope.block:
            return tensor
        assert scope.outer is not None
        outer = self.local(tensor, scope.outer)
        if outer not in scope.imported:
            scope.imported[outer] = self.add_parameter(scope, outer, outer.name)
        return scope.imported[outer]

    def consume(self, tensor: Tensor) -> Tensor:
        """The local form of a tensor that a layer or an output reads."""
        if tensor.block is not self.scope.block:
            tensor = self.local(tensor, self.scope)
        link: Tensor | None = tensor
        while link and not link.used:
            link.used, link = True, link.source
        return tensor
