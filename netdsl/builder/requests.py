"""What a front end hands to the builder."""

from types import NoneType
from typing import Any, NamedTuple

from netdsl.builder.drafts import DraftBlock, Shared, Tensor
from netdsl.diagnostics.site import Site
from netdsl.operators.declaration import Operator


class Request(NamedTuple):
    """A call: where it stands, and its tensors and compile-time values."""

    site: Site
    positional: list[Any]
    keywords: dict[str, Any]


def chosen_form(operator: Operator, request: Request) -> Operator:
    """The operator, or its `second_form` if the call is for that. It may add keywords to the request."""
    _, positional, keywords = request

    name, at = operator.second_form_with, int(operator.implicit_port is not None)
    value = keywords.get(name or "", positional[at] if len(positional) > at else None)
    if type(value) is not (str if name == "equation" else Tensor) or not operator.is_built_in:
        return operator
    form = operator.second_form
    # As in torch, an optional tensor may follow the required ones without its keyword.
    for port in form.declared.inputs[at + 1 :]:
        is_next = len(positional) > at + 1 and type(positional[at + 1]) in (Tensor, NoneType)
        if is_next and port.name not in keywords:
            keywords[port.name] = positional.pop(at + 1)
    return form


class SharedLayer:
    """One module for several calls, from `Builder.share`. It joins the network when it is first called."""

    def __init__(self, preset: Request, owner: DraftBlock, in_loop: bool) -> None:
        #: The request that made it, whose `name=` and other options hold for the module.
        self.preset, self.owner, self.in_loop = preset, owner, in_loop
        #: The user's variable for it.
        self.name: str | None = None
        self.shared: Shared | None = None
