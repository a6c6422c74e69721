"""Records layers as they run: names them, nests them in blocks and loops, and keeps each block closed."""

from collections.abc import Hashable
from typing import Any

from netdsl.builder.drafts import BlockStep, DraftBlock, DraftNode, Shared, Step, Tensor
from netdsl.builder.failures import POISON
from netdsl.builder.layer_names import Labels, WholeName, name_problem, named_twice
from netdsl.builder.requests import SharedLayer
from netdsl.builder.state import State
from netdsl.diagnostics.diagnostic import Refusal
from netdsl.diagnostics.site import Site
from netdsl.diagnostics.source import Span
from netdsl.ir.names import labelled


class _Claim:
    """Who has a name in a block, and how often it has run."""

    __slots__ = ("iteration", "loop", "namesakes", "runs", "site")

    def __init__(self, site: Site, loop: object, iteration: object) -> None:
        self.site, self.loop, self.iteration, self.runs = site, loop, iteration, 0
        #: How many shared instances wanted this name too, and were numbered.
        self.namesakes = 0

    def admits(self, site: Site, scope: "Scope", in_loop: bool) -> bool:
        """Whether a layer may be the next run of this name."""
        if not in_loop or not self.runs:
            return False
        # The branches of an `if` in a loop may share a name, as only one of them runs each time.
        return self.site is site or (self.loop is scope.loop and self.iteration is not scope.body)


class Scope:
    """A block call that is under way."""

    def __init__(self, block: DraftBlock, step: BlockStep | None, outer: "Scope | None") -> None:
        self.block, self.step, self.outer = block, step, outer
        self.depth: int = outer.depth + 1 if outer else 0
        #: Whether its weights may be those of an earlier call.
        self.is_shared: bool = bool(outer and step and (outer.is_shared or step.shared))
        self.finished = False
        #: Where steps go now: the block's body, or an iteration of `loop`.
        self.body: list[DraftNode] = block.body
        self.loop: Span | None = None
        #: The block calls of that loop that later iterations may copy.
        self.originals: dict[Hashable, Any] = {}
        self.numbers: dict[Site, str] = {}
        self.claims: dict[str, _Claim] = {}
        #: Kept only once a name has dots or is whole, as until then `claims` finds every clash.
        self.labels: Labels | None = None
        #: The numbered name of each `shared(...)` whose variable's name was taken.
        self.renamed: dict[tuple[str, Site], str] = {}
        #: The tensors that stand for others across the edge of this block.
        self.imported: dict[Tensor, Tensor] = {}
        self.exported: dict[Tensor, Tensor] = {}


class Scopes:
    def __init__(self, state: State, name: str) -> None:
        self.state = state
        self.current = Scope(DraftBlock(name, "", {}), None, None)
        self._of_block = {self.current.block: self.current}
        #: Numbers the statement under way. A front end counts it up, so that generated code keeps its lines.
        self.statement = 0
        self._valid_names: set[str] = set()

    def add(self, step: Step, name: Any, instance: SharedLayer | None) -> None:
        """Names a step, and puts it at the end of the current block."""
        scope, site = self.current, step.site
        automatic = scope.numbers.get(site)
        if automatic is None:
            automatic = scope.numbers[site] = f"n{len(scope.numbers)}"
        if instance:
            self._call_instance(step, instance)
        elif name is None and scope.labels is None:
            step.name, step.run = automatic, self._claim(scope, automatic, site, scope.loop is not None)
            scope.block.members.append(step)
        else:
            is_named = name is not None and name is not POISON and self._is_valid(name, site)
            self._name(scope, step, name if is_named else automatic, site, scope.loop is not None)
        scope.body.append(step)

    def _is_valid(self, name: Any, site: Site) -> bool:
        """Reports a name that no layer can have."""
        name = name.text if type(name) is WholeName else name
        if type(name) is str and name in self._valid_names:
            return True
        if problem := name_problem(name):
            (code, message, advice), reporter = problem, self.state.reporter
            reporter.report(Refusal(code, message, site.argument("name"), advice), reporter.frame)
            return False
        self._valid_names.add(name)
        return True

    def _name(self, scope: Scope, step: Step, name: str | WholeName, site: Site, in_loop: bool) -> None:
        """Makes a step a member of a block."""
        if isinstance(name, str):
            step.name, step.run = name, self._claim(scope, name, site, in_loop)
        else:
            step.name, step.run = name.in_loop() if in_loop else (name.text, None)
        if scope.labels is None and (type(name) is WholeName or "." in name):
            scope.labels = Labels()
            for member in scope.block.members:
                scope.labels.add(labelled(member.name, member.run), member.span)
        if scope.labels and (clash := scope.labels.add(labelled(step.name, step.run), site.span)):
            self.state.reporter.report(clash, self.state.reporter.frame)
        scope.block.members.append(step)

    def _claim(self, scope: Scope, name: str, site: Site, in_loop: bool) -> int | None:
        """Takes a name in a block, and returns its run count if it is inside loops."""
        claim = scope.claims.get(name)
        if claim is None:
            claim = scope.claims[name] = _Claim(site, scope.loop if in_loop else None, scope.body)
        elif not claim.admits(site, scope, in_loop):
            reporter = self.state.reporter
            reporter.report(named_twice(name, site.span, claim.site.span), reporter.frame)
        if not in_loop:
            return None
        claim.site, claim.iteration = site, scope.body
        claim.runs += 1
        return claim.runs - 1

    def _instance_name(self, instance: SharedLayer, owner: Scope) -> str | WholeName:
        """Its `name=`, or else its variable's name. Instances that pass through one variable are numbered."""
        made = instance.preset
        name: str | WholeName | None = made.keywords.get("name", instance.name)
        if name is None or not self._is_valid(name, made.site):
            return owner.numbers.setdefault(made.site, f"n{len(owner.numbers)}")
        if not isinstance(name, str):
            return name
        free = name
        while "name" not in made.keywords and (claim := owner.claims.get(free)):
            if claim.admits(made.site, owner, instance.in_loop):
                break
            # A list that a loop fills keeps one name, with run counts.
            known = owner.renamed.get((name, made.site))
            if known and known != free and instance.in_loop:
                return known
            owner.claims[name].namesakes += 1
            free = owner.renamed[name, made.site] = f"{name}_{owner.claims[name].namesakes}"
        return free

    def _call_instance(self, step: Step, instance: SharedLayer) -> None:
        owner = self._of_block[instance.owner]
        if owner.finished:
            message = "this shared instance belongs to a block call that has ended"
            advice = "make it outside and pass it in"
            self.state.reporter.report(Refusal("E_NAME", message, step.span, advice), step.frame)
            owner = self.current
        if instance.shared is None:
            name = self._instance_name(instance, owner)
            self._name(owner, step, name, instance.preset.site, instance.in_loop)
            instance.shared = Shared(owner.block, step)
        step.shared = shared = instance.shared
        step.name, step.run = shared.first.name, shared.first.run
        scope: Scope | None = self.current
        while scope and scope is not owner and shared not in scope.block.borrowed:
            scope.block.borrowed.append(shared)
            scope = scope.outer

    def enter(self, step: BlockStep, name: str, values: dict[str, Any]) -> dict[str, Any]:
        """Starts a call of a block. Gives its arguments, with each tensor as the block sees it."""
        outer = self.current
        step.block = DraftBlock(
            name, f"{step.path}.", {k: v for k, v in values.items() if type(v) is not Tensor}
        )
        scope = self.current = self._of_block[step.block] = Scope(step.block, step, outer)
        return {
            key: self._add_parameter(scope, self.local(value, outer), key) if type(value) is Tensor else value
            for key, value in values.items()
        }

    def may_copy(self, step: BlockStep) -> bool:
        """Whether a call that is about to run can be the copy of another, or have copies."""
        return self.current.loop is not None and not (step.shared or self.current.is_shared)

    def note_copy(self, original: BlockStep, copy: BlockStep) -> None:
        scope = self._of_block[copy.block] = Scope(copy.block, copy, self._of_block[copy.parent])
        scope.finished = True

    def pass_in(self, step: BlockStep, tensors: list[Tensor], like: DraftBlock) -> None:
        """Gives its inputs to a call that does not run, but does the same with them as another block."""
        for tensor, parameter in zip(tensors, like.parameters, strict=True):
            step.inputs.append(self.consume(tensor) if parameter.used else self.local(tensor, self.current))

    def leave(self) -> None:
        scope = self.current
        assert scope.outer is not None and scope.step is not None
        scope.finished, self.current, self.statement = True, scope.outer, scope.step.statement

    def exported(self, value: Any, seen: set[int]) -> Any:
        """A block's result as its caller sees it. Lists and dicts stay the same objects."""
        if type(value) is Tensor:
            return self.local(value, self.current) if self._of_block[value.block].finished else value
        if type(value) not in (tuple, list, dict) or id(value) in seen:
            return value
        self.state.budget.charge(1 + len(value))
        if type(value) is tuple:
            return tuple([self.exported(item, seen) for item in value])
        seen.add(id(value))
        for key in value if type(value) is dict else range(len(value)):
            value[key] = self.exported(value[key], seen)
        return value

    def _add_parameter(self, scope: Scope, outer: Tensor, name: str | None) -> Tensor:
        assert scope.step is not None
        inner = Tensor(outer.type, scope.block, None, outer)
        inner.name = name
        scope.step.inputs.append(outer)
        scope.block.parameters.append(inner)
        return inner

    def local(self, tensor: Tensor, scope: Scope) -> Tensor:
        """The tensor as a block sees it: taken out of the calls that have ended, and into those under way."""
        while tensor.block is not scope.block and (home := self._of_block[tensor.block]).finished:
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
            scope.imported[outer] = self._add_parameter(scope, outer, outer.name)
        return scope.imported[outer]

    def discard(self) -> None:
        """Cuts the cycles between blocks, steps and tensors."""
        for block, scope in self._of_block.items():
            for step in block.members:
                del step.inputs, step.outputs
            del block.body, block.members
            vars(scope).clear()

    def consume(self, tensor: Tensor) -> Tensor:
        """The local form of a tensor that a layer or an output reads."""
        if tensor.block is not self.current.block:
            tensor = self.local(tensor, self.current)
        link: Tensor | None = tensor
        while link and not link.used:
            link.used, link = True, link.source
        return tensor

    def consume_all(self, tensors: list[Tensor]) -> list[Tensor]:
        block = self.current.block
        for tensor in tensors:
            if tensor.source or tensor.block is not block:
                return list(map(self.consume, tensors))
            tensor.used = True
        return tensors
