"""Merges the variants of a network into one tree of blocks, as one module has to run them all.

A block that is the same in every variant stays as it is. Any other gets a `Branch`, whose arms are its
distinct forms. Its parameters and members are those of all arms, and so are its body and results, in turn.
"""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from netdsl.analysis.likeness import Likeness, same_function
from netdsl.analysis.sharing import Slots, fullest_calls
from netdsl.ir.graph import Graph
from netdsl.ir.names import is_automatic
from netdsl.ir.nodes import Arm, Block, BlockCall, Body, Branch, Call, Instance, Loop, OpCall, Value
from netdsl.ir.walking import calls_in


class Merged(NamedTuple):
    root: Block
    #: For the calls of blocks that have a branch, as they may leave out parameters.
    slots: Mapping[Call, Slots]
    #: What stands for each call that had to be changed.
    replaced: Mapping[Call, Call]


class _Form(NamedTuple):
    """A block in one variant."""

    given: Mapping[str, bool]
    block: Block
    #: The parameters that are optional inputs.
    inputs: Mapping[Value, str]


class _Split(NamedTuple):
    input: str
    absent: "_Tree"
    given: "_Tree"


#: Leads to the number of a distinct form.
_Tree: TypeAlias = int | _Split
#: A merged block, and what tells its parameters apart: for an optional input, its name.
_Result: TypeAlias = tuple[Block, Sequence[Hashable]]


def merge_variants(graph: Graph) -> Merged:
    if not graph.variants:
        return Merged(graph.root, {}, {})
    merger = _Merger()
    forms = [
        _Form(given, each.root, {each.inputs[name]: name for name in each.optional})
        for given, each in graph.variants
    ]
    root, _ = merger.merge(forms, list(graph.inputs))
    return Merged(root, merger.slots, merger.replaced)


def _types(call: Call) -> Hashable:
    borrowed = call.block.borrowed if isinstance(call, BlockCall) else ()
    return tuple([value.type for value in (*call.inputs, *call.outputs)]), call.shared, borrowed


def _keys(form: _Form) -> list[Hashable]:
    seen = Counter[Hashable]()
    keys: list[Hashable] = []
    for value in form.block.parameters:
        seen[value.name, value.type] += 1
        keys.append(form.inputs.get(value) or (value.name, value.type, seen[value.name, value.type]))
    return keys


def _inner(form: _Form, call: BlockCall) -> _Form:
    pairs = zip(call.block.parameters, call.inputs, strict=True)
    return _Form(form.given, call.block, {own: form.inputs[x] for own, x in pairs if x in form.inputs})


def _tree(forms: Sequence[tuple[Mapping[str, bool], int]], depth: int = 0) -> _Tree:
    """The variants agree on the first `depth` inputs that they asked for, and so on which comes next."""
    if len({number for _, number in forms}) == 1:
        return forms[0][1]
    name = list(forms[0][0])[depth]
    sides = [[form for form in forms if form[0][name] is flag] for flag in (False, True)]
    trees = [_tree(side, depth + 1) for side in sides if side]
    return trees[0] if trees[0] == trees[-1] else _Split(name, *trees)


def _leaves(tree: _Tree) -> set[int]:
    return {tree} if isinstance(tree, int) else _leaves(tree.absent) | _leaves(tree.given)


class _Merger:
    def __init__(self) -> None:
        self.slots: dict[Call, Slots] = {}
        self.replaced: dict[Call, Call] = {}
        self._likeness = Likeness(same_function, _types)
        #: The root's value for each optional input.
        self._inputs: dict[str, Value] = {}

    def _identity(self, form: _Form) -> Hashable:
        return self._likeness.of_block(form.block), form.block.borrowed, tuple(_keys(form))

    def merge(self, forms: Sequence[_Form], names: Sequence[Hashable] | None = None) -> _Result:
        """`names` are the keys of the root's parameters, which are the same in all variants."""
        if names:
            self._inputs = {name: value for value, name in forms[0].inputs.items()}
        numbers: dict[Hashable, int] = {}
        places = [numbers.setdefault(at if names else self._identity(f), at) for at, f in enumerate(forms)]
        if len(numbers) == 1:
            return forms[0].block, _keys(forms[0])
        keys = {at: names or _keys(forms[at]) for at in numbers.values()}
        parameters: dict[Hashable, Value] = {}
        for at, own in keys.items():
            for key, value in zip(own, forms[at].block.parameters, strict=True):
                parameters.setdefault(key, value)
        callees = self._callees(
            [forms[at]._replace(given=f.given) for f, at in zip(forms, places, strict=True)]
        )
        arms = {}
        for at, own in keys.items():
            block = forms[at].block
            values = dict(zip(block.parameters, map(parameters.__getitem__, own), strict=True))
            body = self._body(block.body, forms[at], values, callees, parameters)
            arms[at] = Arm(body, tuple([values.get(value, value) for value in block.results]))

        def branch(tree: _Tree) -> Arm | Branch:
            if isinstance(tree, int):
                return arms[tree]
            # A tensor that one side has and the other lacks tells them apart as well as the input does.
            has = set.intersection(*[set(keys[at]) for at in _leaves(tree.given)])
            has -= {*self._inputs, *(key for at in _leaves(tree.absent) for key in keys[at])}
            key = next((key for key in parameters if key in has), tree.input)
            return Branch(self._parameter(parameters, key), branch(tree.absent), branch(tree.given))

        choice = branch(_tree([(form.given, at) for form, at in zip(forms, places, strict=True)]))
        assert isinstance(choice, Branch)
        blocks = [forms[at].block for at in arms]
        merged = blocks[0]._replace(
            parameters=tuple(parameters.values()),
            body=tuple([node for arm in arms.values() for node in arm.body]),
            results=tuple([value for arm in arms.values() for value in arm.results]),
            borrowed=tuple(dict.fromkeys(each for block in blocks for each in block.borrowed)),
            branch=choice,
        )
        return merged._replace(members=self._members(merged, blocks)), list(parameters)

    def _parameter(self, parameters: dict[Hashable, Value], key: Hashable) -> Value:
        """A block is passed an optional input if it needs to know whether that is given."""
        if key not in parameters:
            parameters[key] = Value(*self._inputs[str(key)])
        return parameters[key]

    def _callees(self, forms: Sequence[_Form]) -> "dict[str, _Result | OpCall]":
        """What the calls at each path are to run. Those of shared instances are left to their own rules."""
        calls: dict[str, list[tuple[_Form, Call]]] = {}
        for form in forms:
            for call in calls_in(form.block.body):
                if not call.shared:
                    calls.setdefault(call.path, []).append((form, call))
        callees: dict[str, _Result | OpCall] = {}
        for path, group in calls.items():
            first = group[0][1]
            if isinstance(first, BlockCall):
                callees[path] = self.merge([_inner(f, c) for f, c in group if isinstance(c, BlockCall)])
            elif len({(self._likeness.of_call(call), _types(call)) for _, call in group}) == 1:
                callees[path] = first
            elif first.block or not is_automatic(first.name):
                # One module is called in several ways, as a shared instance may be.
                callees[path] = first._replace(shared=Instance(first.name, first.run, path, first.kind))
        return callees

    def _body(
        self,
        body: Body,
        form: _Form,
        values: Mapping[Value, Value],
        callees: "Mapping[str, _Result | OpCall]",
        parameters: dict[Hashable, Value],
    ) -> Body:
        nodes: list[Call | Loop] = []
        for node in body:
            if isinstance(node, Loop):
                bodies = [self._body(each, form, values, callees, parameters) for each in node.iterations]
                nodes.append(Loop(tuple(bodies)))
                continue
            call: Call = node._replace(inputs=tuple([values.get(value, value) for value in node.inputs]))
            callee = None if node.shared else callees.get(node.path)
            if isinstance(callee, OpCall):
                assert isinstance(call, OpCall)
                if callee.shared:
                    call = call._replace(shared=callee.shared)
                else:
                    call = call._replace(target=callee.target)
            elif callee and isinstance(node, BlockCall):
                call = self._block_call(call, _keys(_inner(form, node)), callee, parameters)
            self.replaced[node] = call
            nodes.append(call)
        return tuple(nodes)

    def _block_call(
        self, call: Call, own: Sequence[Hashable], callee: _Result, parameters: dict[Hashable, Value]
    ) -> Call:
        assert isinstance(call, BlockCall)
        block, keys = callee
        if not block.branch:
            return call._replace(target=block)
        passed = dict(zip(own, call.inputs, strict=True))
        passed |= {key: self._parameter(parameters, key) for key in keys if key in self._inputs}
        call = call._replace(target=block, inputs=tuple(passed.values()))
        self.slots[call] = tuple(map({key: slot for slot, key in enumerate(passed)}.get, keys))
        return call

    def _members(self, merged: Block, blocks: Sequence[Block]) -> tuple[Call, ...]:
        fullest, members = fullest_calls(merged), dict[str, Call]()
        for block in blocks:
            for member in block.members:
                call = self.replaced.get(member, member)
                members.setdefault(member.label, fullest.get(call.shared, call) if call.shared else call)
        return tuple(members.values())
