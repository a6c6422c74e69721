"""`tie=`: finds the weight that a tie means, and equates the two shapes."""

from netdsl.builder.blame import Blame
from netdsl.builder.conflicts import explain
from netdsl.builder.drafts import BlockStep, DraftBlock, OpStep, Step
from netdsl.builder.sharing import weights_so_far
from netdsl.builder.state import State
from netdsl.builder.weight_options import Setting
from netdsl.diagnostics.diagnostic import Refusal
from netdsl.ir.names import state_key
from netdsl.operators.declaration import Weights
from netdsl.shapes.dims import Shape, show_shape


class Tying:
    def __init__(self, state: State) -> None:
        self.state = state
        #: The key that each tied key takes its tensor from, which may be tied in turn.
        self.links: dict[str, str] = {}
        #: The members of the blocks that have been looked into, by path, and how many of each those are.
        self._layers: dict[str, Step] = {}
        self._indexed: dict[DraftBlock, int] = {}

    def constrain(self, setting: Setting, must_exist: bool) -> None:
        """Lets a tie decide widths while they are still open. Only layers that have run can be found."""
        for block in setting.blocks:
            self._index(block)
        own = _weights_so_far(setting.step)
        for key, target in setting.entries.items():
            layers = {
                name: layer for name in _candidates(setting, key, target) if (layer := self._layer_of(name))
            }
            if must_exist and not layers:
                raise _no_target(setting, key, target, _layer_paths(setting.blocks[-1]))
            for candidate, layer in layers.items():
                theirs = _weights_so_far(layer).get(candidate)
                mine = own.get(state_key(setting.step.path, key))
                if theirs is not None and mine is not None:
                    self._equate(setting, key, mine, candidate, theirs)
                    break

    def _index(self, block: DraftBlock) -> None:
        """A block that is under way may have grown since the last time."""
        self._layers |= {step.path: step for step in block.members[self._indexed.get(block, 0) :]}
        self._indexed[block] = len(block.members)

    def _layer_of(self, key: str) -> Step | None:
        parts = key.split(".")
        for length in range(1, len(parts) + 1):
            step = self._layers.get(".".join(parts[:length]))
            if isinstance(step, OpStep):
                return step
            if step:
                self._index(step.block)
        return None

    def _equate(self, setting: Setting, key: str, mine: Shape, target: str, theirs: Shape) -> None:
        solver, step = self.state.solver, setting.step
        shapes = [show_shape(solver.resolve_shape(shape)) for shape in (mine, theirs)]
        message = (
            f"`{key or step.name}` is {shapes[0]}, so it cannot be tied to `{target}`, which is {shapes[1]}"
        )
        if len(mine) != len(theirs):
            raise Refusal("E_CONSTRAINT", message, step.span)
        for left, right in zip(mine, theirs, strict=True):
            blame = Blame(step.span, step.frame, message, left, right)
            if left != right and (conflict := solver.require(left, "==", right, blame)):
                raise explain(self.state, conflict)

    def link(self, setting: Setting, key: str, target: str, weights: Weights) -> None:
        """Ties one key, now that all the `weights` of the network are known."""
        full = state_key(setting.step.path, key)
        found = next((name for name in _candidates(setting, key, target) if name in weights), None)
        # In a loop or a block, the first run of a layer may well be the one that all its runs are tied to.
        if found is None or (found == full and setting.step.run is None and len(setting.blocks) == 1):
            layers = [known.rpartition(".")[0] for known in weights if known != full]
            raise _no_target(setting, key, target, layers)
        self._equate(setting, key, weights[full], found, weights[found])
        if "." not in found + full:
            # torch converts a module's own parameters one by one, with no chance to tie them again.
            message = f"`{full}` cannot be tied to another `weight` of the whole network"
            raise Refusal("E_ARGUMENT", message, setting.span_of(target), f"use `{found}` twice")
        if self.owner(found) != self.owner(full):
            self.links[self.owner(full)] = self.owner(found)

    def owner(self, key: str) -> str:
        chain = []
        while key in self.links:
            chain.append(key)
            key = self.links[key]
        self.links.update(dict.fromkeys(chain, key))
        return key


def _layer_paths(block: DraftBlock) -> list[str]:
    inner = [
        path for step in block.members if isinstance(step, BlockStep) for path in _layer_paths(step.block)
    ]
    return [step.path for step in block.members if isinstance(step, OpStep)] + inner


def _weights_so_far(step: Step) -> Weights:
    if isinstance(step, OpStep):
        return {state_key(step.path, key): shape for key, shape in weights_so_far(step.operation).items()}
    return {key: shape for member in step.block.members for key, shape in _weights_so_far(member).items()}


def _candidates(setting: Setting, key: str, target: str) -> list[str]:
    """The keys that a tie may mean: of a layer or of a weight, in the nearest block that has one."""
    names = (f"{target}.{key.rpartition('.')[2] or 'weight'}", target)
    return [block.prefix + name for block in setting.blocks for name in names]


def _no_target(setting: Setting, key: str, target: str, layers: list[str]) -> Refusal:
    suffix = f".{key}" if target.endswith(f".{key}") else ""
    fix = setting.respelling(target, [layer + suffix for layer in layers])
    message = f"there is no other layer `{target}` with a weight to tie `{key or setting.step.name}` to"
    return Refusal("E_NAME", message, setting.span_of(target), fix)
