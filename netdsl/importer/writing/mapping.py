"""Finds a short `weights` mapping from the original's keys to the network's, which also runs backwards."""

import re
from collections.abc import Iterator
from itertools import product
from math import prod
from typing import NamedTuple

from netdsl.checkpoints.key_routes import compiled, replaced
from netdsl.importer.trace import Trace, Untranslatable
from netdsl.importer.writing.layers import Layer, aliases_in
from netdsl.ir.graph import Graph
from netdsl.ir.key_rules import Rule, Split, StoredShape
from netdsl.ir.names import state_key

#: These are folded into `weight` before any rule runs.
_NORMALIZED = re.compile(r"(weight_[gv]|parametrizations\.weight\.original[01])$")
#: A pattern cannot hold all that a name can, but `*` matches it.
_SIGN = r"[#^*?{}\[\]()|\\$]"
_FEW_RULES = 8
_SIGNS = re.compile(f"{_SIGN}(?:[^.]*{_SIGN})?")


class _Move(NamedTuple):
    """What is to become of one stored tensor."""

    targets: tuple[str | None, ...]
    is_transposed: bool = False
    split: Split | None = None
    is_reshaped: bool = False


def find_rules(trace: Trace, layers: list[Layer], graph: Graph) -> list[Rule]:
    moves = _moves(trace, layers, graph)
    rules = _covering(moves, trace)
    if len(rules) > _FEW_RULES:
        # Exceptions must come before the general rule, and they may be in the last stage.
        rules = min(rules, _covering(dict(reversed(moves.items())), trace), key=len)
    return [*_unstacking(layers), *_spelt_out(rules)]


def _covering(moves: dict[str, _Move], trace: Trace) -> list[Rule]:
    """For each key in turn that no rule moves yet, the most general one that moves no other key wrongly."""
    rules = []
    pending = {key: move for key, move in moves.items() if move != _Move((key,))}
    # Keys to ignore go first, as the rules for the others may then be shorter.
    for key in sorted(pending, key=lambda key: any(moves[key].targets)):
        if key not in pending:
            continue
        settled = [new for old, move in moves.items() if old not in pending for new in move.targets if new]
        for rule in _moving(key, moves[key], trace) if any(moves[key].targets) else _ignoring(key):
            if key in (served := _served(rule, pending, settled, trace)):
                rules.append(rule)
                pending = {old: move for old, move in pending.items() if old not in served}
                break
        else:
            raise Untranslatable(f"no rule of a `weights` mapping can tell the key {key!r} from the others")
    return rules


def _unstacking(layers: list[Layer]) -> list[Rule]:
    """The other rules see row 3 of a stack `key` as `key.3`."""
    stacks = (stored.key for layer in layers for stored in layer.weights.values() if stored.row is not None)
    patterns = dict.fromkeys(_starred(key.split(".")[-2:]) for key in stacks)
    return [Rule(pattern, (f"{pattern}.#",), unstack=True) for pattern in patterns]


def _moves(trace: Trace, layers: list[Layer], graph: Graph) -> dict[str, _Move]:
    moves: dict[str, _Move] = {}
    stacks: set[str] = set()
    for layer in layers:
        for key, stored in layer.weights.items():
            if stored.row is not None:
                stacks.add(stored.key)
                stored = stored._replace(key=f"{stored.key}.{stored.row}")
            if key in layer.ties and stored.key in moves:
                continue
            split = Split(groups=stored.groups) if stored.parts > 1 else None
            blank = _Move((None,) * stored.parts, stored.is_transposed, split)
            move = moves.get(stored.key, blank)
            if move[1:3] != blank[1:3] or len(move.targets) != stored.parts or move.targets[stored.part]:
                raise Untranslatable(f"`{stored.key}` is used in two layouts")
            targets = list(move.targets)
            targets[stored.part] = state_key(layer.path, key)
            is_reshaped = move.is_reshaped or stored.is_reshaped
            moves[stored.key] = move._replace(targets=tuple(targets), is_reshaped=is_reshaped)
    aliases, ours = aliases_in(trace), {*graph.weights(), *graph.buffers()}
    ours -= {target for move in moves.values() for target in move.targets}
    #: Where the state that no node lists goes, such as a batch norm's count of batches.
    homes = {stored.key.rpartition(".")[0]: x.path for x in layers for stored in x.weights.values()}
    used = dict(moves)
    for key in trace.module.state_dict():
        if key in used or key in stacks or _NORMALIZED.sub("weight", key) in used:
            continue
        names = aliases.get(key, [key])
        inside = [
            name + each.removeprefix(block.path) if block.path else f"{name}.{each}"
            for name, block in trace.externs.items()
            for each in (key, *names)
            if not block.path or each.startswith(f"{block.path}.")
        ]
        nearby = [f"{homes.get(each.rpartition('.')[0])}.{each.rpartition('.')[2]}" for each in names]
        target = next((each for each in [*inside, *nearby] if each in ours or each in inside), None)
        twin = next((used[each] for each in names if each in used), None)
        moves[key] = twin if twin and not inside else _Move((target,))
    return moves


def _ignoring(key: str) -> Iterator[Rule]:
    """Rules that would ignore a key, those for its outermost modules first."""
    parts = _SIGNS.sub("*", key).split(".")
    for end in range(1, len(parts) + 1):
        for start in reversed(range(end)):
            if not parts[start].isdigit():
                yield Rule(_starred(parts[start:end]), (None,))
                yield Rule(".".join(parts[start:end]), (None,))
        yield Rule(f"^{'.'.join(parts[:end])}", (None,))


def _moving(key: str, move: _Move, trace: Trace) -> Iterator[Rule]:
    """Rules that would move a key, those with the least context first. The last is for this key alone."""
    paths = [each.split(".") if each else [] for each in (_SIGNS.sub("*", key), *move.targets)]
    named = [path for path in paths if path]
    most = min(map(len, named)) - 1
    tail = next((at for at in range(most) if len({path[-1 - at] for path in named}) > 1), most)
    head = next((at for at in range(most) if len({path[at] for path in named}) > 1), most)
    starts = [*(("", start) for start in range(head, -1, -1)), ("^", 0)]
    endings = dict.fromkeys([min(tail, 1), tail, 0])
    # A rule for all layers is best, then one for a stage, and last one for this layer.
    for fixed, (anchor, start), kept in product((0, 1, most + 1), starts, endings):
        cut = [path[start : len(path) - kept] for path in paths]
        if start + kept > most or (cut[0][0].isdigit() and not anchor):
            continue
        # A `*` carries a number over, so it can stand only for those that stay.
        has_same_numbers = len({tuple(filter(str.isdigit, each)) for each in cut if each}) == 1
        end = None if has_same_numbers else head - start
        pattern, *targets = (_starred(each, fixed, end) for each in cut)
        yield _rule(anchor + pattern, tuple([x or None for x in targets]), move, trace, key)


def _starred(parts: list[str], fixed: int = 0, end: int | None = None) -> str:
    """With `*` for the numbers among the parts before `end`, except for the first few."""
    starred = [at for at, part in enumerate(parts[:end]) if part.isdigit()][fixed:]
    return ".".join("*" if at in starred else part for at, part in enumerate(parts))


def _rule(pattern: str, targets: tuple[str | None, ...], move: _Move, trace: Trace, key: str) -> Rule:
    """One rule with all the actions, which `_spelt_out` takes apart."""
    shape = tuple(trace.tensors[key].shape) if move.is_reshaped and key in trace.tensors else ()
    is_known = bool(shape) and not (move.is_transposed or move.split)
    return Rule(
        pattern,
        targets,
        transpose=() if move.is_transposed else None,
        split=move.split,
        reshape=move.is_reshaped,
        stored=_stored_shape(shape) if is_known else None,
    )


def _stored_shape(shape: tuple[int, ...]) -> StoredShape | None:
    """It leaves out the width, so that a change of it leaves the rule as it is."""
    last = max((at for at, size in enumerate(shape) if size > 1), default=None)
    if shape[0] == 1 or max(shape) == prod(shape):
        return tuple([-1 if at == last else size for at, size in enumerate(shape)])
    is_pointwise_kernel = last == 1 and len(shape) > 2
    return (..., *shape[2:]) if is_pointwise_kernel else None


def _served(rule: Rule, pending: dict[str, _Move], settled: list[str], trace: Trace) -> set[str]:
    """The keys that a rule moves, if it moves each as it should, and could be undone."""
    search, served = compiled(rule.pattern).search, set[str]()
    if any(map(search, settled)):
        return set()
    for key, move in pending.items():
        if match := search(key):
            is_matrix = key not in trace.tensors or trace.tensors[key].ndim > 1
            targets = tuple([replaced(match, target, 0) for target in rule.targets])
            # A tensor that has its shape already may as well be reshaped.
            is_reshaped = rule.reshape and (move.is_reshaped or bool(rule.stored))
            done = _Move(targets, rule.transpose is not None and is_matrix, rule.split, is_reshaped)
            if done != move or (rule.stored and _rule("", (), move, trace, key).stored != rule.stored):
                return set()
            served.add(key)
    if served and not rule.pattern.startswith("^"):
        others = [key for key in pending if key not in served]
        others += set(settled) - {target for key in served for target in pending[key].targets}
        if any(compiled(target).search(key) for target in rule.targets if target for key in others):
            return set()
    return served


def _spelt_out(rules: list[Rule]) -> Iterator[Rule]:
    """A written rule has one action. Only the last of those for one tensor gives the new names."""
    for rule in rules:
        steps = [Rule(rule.pattern, (), transpose=())] if rule.transpose is not None else []
        steps += [Rule(rule.pattern, (), reshape=True, stored=rule.stored)] if rule.reshape else []
        steps += [Rule(rule.pattern, (), split=rule.split)] if rule.split else []
        *earlier, last = steps or [rule]
        yield from earlier
        is_kept = steps and rule.targets == (rule.pattern.removeprefix("^"),)
        yield last._replace(targets=() if is_kept else rule.targets)
