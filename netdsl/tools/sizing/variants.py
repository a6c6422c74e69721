"""One program under many settings."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias, Unpack

from netdsl.api import LoadOptions, make_options
from netdsl.diagnostics.diagnostic import Diagnostic
from netdsl.diagnostics.error import CheckError
from netdsl.diagnostics.source import Source
from netdsl.diagnostics.wording import listing
from netdsl.evaluator.check import check
from netdsl.evaluator.options import Options
from netdsl.evaluator.program import Outcome
from netdsl.network import Network
from netdsl.syntax import tree
from netdsl.syntax.parser import Program, parse
from netdsl.syntax.reading import read_file
from netdsl.tools.usage import UsageError

#: A checked network, or the path of a `.net` file.
Model: TypeAlias = Network | str | os.PathLike[str]

_OPTION_FIELDS = {"plugins": "registry", "input_shape": "input_shapes", "output_shape": "output_shapes"}


class Template(NamedTuple):
    """A program that is parsed once and checked many times."""

    program: Program
    options: Options

    @classmethod
    def of(cls, source: Source, options: Options) -> "Template":
        template = cls(parse(source), options)
        if template.program.errors:
            template.network()
        return template

    @property
    def params(self) -> dict[str, tree.Param]:
        return {node.name.name: node for node in self.program.body if type(node) is tree.Param}

    def free_dimensions(self) -> tuple[str, ...]:
        unfixed = self.options._replace(params={}, dims={})
        return check(self.program, unfixed, advise=False).graph.free

    def refusal(self, problem: str) -> UsageError:
        """An error that also lists what the file accepts."""
        params = listing([f"{name}={node.default.span.brief}" for name, node in self.params.items()], most=30)
        name = self.program.source.name
        accepted = f"the params of {name} are {params}" if params else f"{name} declares no `param`"
        return UsageError(f"{problem}\n{accepted}")

    def setting(self, params: Mapping[str, Any], dims: Mapping[str, int] | None = None) -> "Template":
        return self._replace(options=_overlaid(self.options, params, dims or {}))

    def attempt(self) -> Outcome:
        """Checks this variant. It raises only if a setting names nothing, which no other value can mend."""
        analysis = check(self.program, self.options._replace(given=()), advise=False)
        if any(found.code == "E_NAME" and not found.span.end for found in analysis.diagnostics):
            raise CheckError(analysis.diagnostics)
        return analysis

    def network(self) -> Network:
        return Network(check(self.program, self.options), self.options)


def _overlaid(options: Options, params: Mapping[str, Any], dims: Mapping[str, int]) -> Options:
    return options._replace(params={**options.params, **params}, dims={**options.dims, **dims})


def template_of(model: Model, **keywords: Unpack[LoadOptions]) -> Template:
    """The keywords go on top of those that a network was loaded with."""
    given = make_options(**keywords)
    if not isinstance(model, Network):
        return Template.of(read_file(os.fspath(model)), given)
    fields = [_OPTION_FIELDS.get(name, name) for name, value in keywords.items() if value is not None]
    replaced = {field: getattr(given, field) for field in fields if field not in ("params", "dims")}
    options = _overlaid(model.options._replace(**replaced), given.params, given.dims)
    return Template.of(model.graph.source, options)


def network_of(model: Model, **keywords: Unpack[LoadOptions]) -> Network:
    return model if isinstance(model, Network) and not keywords else template_of(model, **keywords).network()


def sharing_settings(first: Template, second: Template) -> tuple[Template, Template]:
    """Two programs that were given the same settings. Each drops those that only the other declares."""
    if first.program.source is second.program.source:
        return first, second
    names = [_settable(template) for template in (first, second)]

    def without(template: Template, foreign: set[str]) -> Template:
        params, dims = (
            {name: value for name, value in values.items() if name not in foreign}
            for values in (template.options.params, template.options.dims)
        )
        return template._replace(options=template.options._replace(params=params, dims=dims))

    return without(first, names[1] - names[0]), without(second, names[0] - names[1])


def _settable(template: Template) -> set[str]:
    return {*template.params, *(template.free_dimensions() if template.options.dims else ())}


def first_error(diagnostics: Iterable[Diagnostic]) -> Diagnostic:
    return next(found for found in diagnostics if found.severity == "error")
