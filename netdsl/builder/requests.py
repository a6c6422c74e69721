"""What a front end hands to the builder."""

from typing import Any, NamedTuple

from netdsl.builder.drafts import DraftBlock, Shared
from netdsl.diagnostics.site import Site


class Request(NamedTuple):
    """A call: where it stands, and its tensors and compile-time values."""

    site: Site
    positional: list[Any]
    keywords: dict[str, Any]


class SharedLayer:
    """One module for several calls, from `Builder.share`. It joins the network when it is first called."""

    def __init__(self, preset: Request, owner: DraftBlock, in_loop: bool) -> None:
        #: The request that made it, whose `name=` and other options hold for the module.
        self.preset, self.owner, self.in_loop = preset, owner, in_loop
        #: The user's variable for it.
        self.name: str | None = None
        self.shared: Shared | None = None
