"""The files that are open in the editor, each checked when something first asks for the result."""

import os
from collections.abc import Callable, Sequence
from functools import cached_property

from lsprotocol import types
from pygls.uris import from_fs_path, to_fs_path

from netdsl import limits
from netdsl.diagnostics.diagnostic import Diagnostic
from netdsl.diagnostics.error import CheckError
from netdsl.diagnostics.source import Source, Span
from netdsl.evaluator.check import check
from netdsl.evaluator.options import Options
from netdsl.evaluator.program import Outcome
from netdsl.operators.registry import Registry
from netdsl.syntax import tree
from netdsl.syntax.parser import Program, parse
from netdsl.syntax.reading import located, read_file, too_large
from netdsl.tools.editor.layers import Layers
from netdsl.tools.editor.positions import Positions
from netdsl.tools.editor.scopes import Scopes
from netdsl.tools.watching import file_version


class Document:
    """One version of an open file. A change to it, or to a file that it imports, makes a new Document."""

    def __init__(self, workspace: "Workspace", uri: str, text: str, version: int) -> None:
        self.workspace, self.uri, self.version = workspace, uri, version
        self.positions = workspace.positions
        self.registry = Registry(workspace.plugins)
        path = to_fs_path(uri)
        self.source = Source(text, os.path.basename(path or uri), path)
        self.real_path = path and os.path.realpath(path)
        #: The real paths of the files that checking it has read, or tried to, with their versions then.
        self.imported: dict[str, object] = {}

    @cached_property
    def program(self) -> Program:
        if len(self.source.text) > limits.FILE_BYTES:
            errors = list(too_large(self.source.name).diagnostics)
            return Program(self.source, [tree.Broken(Span(self.source, 0, 0), [])], errors)
        return parse(self.source)

    @cached_property
    def is_library(self) -> bool:
        return tree.is_library([node for node in self.program.body if not isinstance(node, tree.Broken)])

    @cached_property
    def analysis(self) -> Outcome:
        """One pass, so that it keeps up with typing. Its fixes are untried."""
        self.imported.clear()
        return self._check(advise=False)

    @cached_property
    def advised(self) -> list[Diagnostic]:
        """The diagnostics as `netdsl check` has them, with the advice that takes further passes."""
        return self.analysis.diagnostics and self._check(advise=True).diagnostics

    def _check(self, advise: bool) -> Outcome:
        def read(path: str, name: str) -> Source:
            self.imported.setdefault(os.path.realpath(path), file_version(path))
            return self.workspace.read(path, name)

        program, options = self.program, Options(self.registry, read=read)
        if self.is_library:
            program, options = _importing(self.source, options)
        return check(program, options, advise=advise)

    @cached_property
    def scopes(self) -> Scopes:
        return Scopes(self.program)

    @cached_property
    def layers(self) -> Layers:
        """The blocks of a library have shapes only as the open networks call them."""
        if not self.is_library:
            return Layers([self.analysis.graph], self.owns)
        graphs = [document.analysis.graph for document in self.workspace.documents.values()]
        return Layers([graph for graph in graphs if any(map(self.owns, graph.imports.values()))], self.owns)

    def owns(self, source: Source) -> bool:
        """Whether a source is this file, perhaps as another file's import."""
        is_same_file = source.path is not None and os.path.realpath(source.path) == self.real_path
        return source is self.source or is_same_file

    def location(self, span: Span) -> types.Location | None:
        uri = self.uri if self.owns(span.source) else self.workspace.uri_of(span.source.path)
        return types.Location(uri, self.positions.range(span)) if uri else None


def _importing(library: Source, options: Options) -> tuple[Program, Options]:
    """A network that does nothing but import a file of blocks, which checks that file as its users do."""
    name = library.name if library.name.endswith(".net") else "untitled.net"
    folder = os.path.dirname(os.path.abspath(library.path or name))
    importer = Source("input x: [B]", "", os.path.join(folder, "<importer>"))
    nowhere = Span(importer, 0, 0)
    program = parse(importer)
    program.body.append(tree.Import(nowhere, tree.Literal(nowhere, name), ()))

    def read(path: str, shown: str) -> Source:
        return library if path == os.path.abspath(os.path.join(folder, name)) else options.read(path, shown)

    return program, options._replace(read=read)


class Workspace:
    def __init__(self, plugins: Sequence[str] = ()) -> None:
        #: These come from the server's command line alone. No file can name a plugin.
        self.plugins = plugins
        self.positions = Positions("utf-16")
        self.documents: dict[str, Document] = {}
        #: Told of each document whose diagnostics may be out of date.
        self.on_stale: Callable[[str], object] = lambda uri: None

    def put(self, uri: str, text: str, version: int) -> None:
        self._renew(uri, text, version)
        self.file_changed(uri)

    def close(self, uri: str) -> None:
        self.documents.pop(uri, None)
        self.file_changed(uri)

    def file_changed(self, uri: str) -> None:
        path = to_fs_path(uri)
        self._outdate(self.importers(path and os.path.realpath(path)))

    def notice_changes_on_disk(self) -> None:
        """Many editors watch no files, and the others only those in the project's folder."""
        users = [
            document
            for document in self.documents.values()
            if any(file_version(path) != version for path, version in document.imported.items())
        ]
        if users:
            self._outdate(users)

    def _outdate(self, users: list[Document]) -> None:
        for user in users:
            self._renew(user.uri, user.source.text, user.version)
        for document in self.documents.values():
            vars(document).pop("layers", None)

    def _renew(self, uri: str, text: str, version: int) -> None:
        document = Document(self, uri, text, version)
        if old := self.documents.get(uri):
            # Until it is checked, the best guess is that it imports what it did.
            document.imported = dict(old.imported)
        self.documents[uri] = document
        self.on_stale(uri)

    def importers(self, real_path: str | None) -> list[Document]:
        return [document for document in self.documents.values() if real_path in document.imported]

    def _open_at(self, path: str) -> Document | None:
        real_path = os.path.realpath(path)
        return next((found for found in self.documents.values() if found.real_path == real_path), None)

    def uri_of(self, path: str | None) -> str | None:
        document = self._open_at(path) if path else None
        return document.uri if document else path and from_fs_path(path)

    def read(self, path: str, name: str) -> Source:
        """An open file reads as the editor has it, saved or not."""
        document = self._open_at(path)
        return Source(document.source.text, name, path) if document else read_file(path, name)

    def imported_by(self, importer: Source, written: object) -> Scopes | None:
        """The names of the file that an import names, if it can be read."""
        if not (isinstance(written, str) and written.endswith(".net")):
            return None
        path = located(written, os.path.dirname(importer.path or ""))
        try:
            return Scopes(parse(self.read(path, written)))
        except (OSError, ValueError, CheckError):
            return None
