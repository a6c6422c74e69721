"""The names that layers and variables can have. Every name in generated code passes through here."""

import builtins
import keyword
import re
from collections.abc import Iterable

# Python's own words, the built-ins that generated methods use, and names that linters find ambiguous.
RESERVED = frozenset(keyword.kwlist).union(
    ("self", "super", "getattr", "setattr", "str", "range", "zip", "list", "len", "int", "float"),
    ("ValueError", "l", "O", "I"),
)
#: Where the number of a run stands in a name, if that is not after a last dot: `layer*`, `blocks.*.attn`.
RUN = "*"
BUILTINS = frozenset(vars(builtins))
#: What `nn.Module` and the generated class have already, and so no submodule can be called.
MODULE_ATTRIBUTES = frozenset(
    """T_destination add_module apply bfloat16 buffers call_super_init children compile cpu cuda double
    dump_patches eval extra_repr float forward get_buffer get_extra_state get_parameter get_submodule half
    ipu load_state_dict modules mtia named_buffers named_children named_modules named_parameters parameters
    register_backward_hook register_buffer register_forward_hook register_forward_pre_hook
    register_full_backward_hook register_full_backward_pre_hook register_load_state_dict_post_hook
    register_load_state_dict_pre_hook register_module register_parameter register_state_dict_post_hook
    register_state_dict_pre_hook requires_grad_ reset_parameters set_extra_state set_submodule share_memory
    state_dict to to_empty train training type xpu zero_grad""".split()  # noqa: SIM905
)


def state_key(path: str, key: str) -> str:
    """The state-dict key of a layer's tensor. A layer that is a tensor itself has an empty `key`."""
    return f"{path}.{key}" if key else path


def labelled(name: str, run: object) -> str:
    """The name of one run of a layer. `run` may also be a range's text."""
    if run is None:
        return name
    return name.replace(RUN, str(run)) if RUN in name else f"{name}.{run}"


def identifier(text: str, fallback: str = "x") -> str:
    """A plain ASCII name. Leading underscores go, as Python gives some of those a meaning."""
    name = re.sub(r"[^A-Za-z0-9_]", "", text).lstrip("_0123456789")[:60]
    return name or fallback


def is_automatic(name: str) -> bool:
    """Whether a layer's name is like those that layers get if they are given none."""
    return re.fullmatch(r"n\d+", name) is not None


def camel_case(text: str) -> str:
    return "".join(part[:1].upper() + part[1:] for part in identifier(text, "block").split("_"))


class Namespace:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = {*RESERVED, *taken}
        self._numbers: dict[str, int] = {}

    def claim(self, *wishes: str, separator: str = "_") -> str:
        """The first wish that is free, or else the first wish with a number."""
        name = next((wish for wish in wishes if wish not in self.taken), wishes[0])
        while name in self.taken:
            self._numbers[wishes[0]] = number = self._numbers.get(wishes[0], 1) + 1
            name = f"{wishes[0]}{separator}{number}"
        self.taken.add(name)
        return name
