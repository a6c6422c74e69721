"""The protocol: keeps the workspace in step with the editor, and hands each request to its feature."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO

from lsprotocol import types
from pygls.lsp.server import LanguageServer

from netdsl.diagnostics.error import CheckError
from netdsl.diagnostics.source import Span
from netdsl.formatter.program import formatted
from netdsl.operators.registry import Registry
from netdsl.tools.editor import completion, hints, hover, navigation, problems, signatures
from netdsl.tools.editor.documents import Document, Workspace
from netdsl.tools.editor.positions import Positions
from netdsl.version import VERSION

# Long enough to read the edits that queued up during the last check, so that only the newest is checked.
_GATHERING_SECONDS = 0.002
# The advice that takes further passes waits for a pause in the typing.
_PAUSE_SECONDS = 0.3
_POLL_SECONDS = 1


def serve(plugins: Sequence[str], reader: BinaryIO, writer: BinaryIO) -> bool:
    """Runs until the editor leaves. Tells whether it asked for a shutdown first, as it should."""
    session = _Session(plugins)
    session.server.start_io(reader, writer)
    return session.is_shut_down


def _formatting(document: Document) -> list[types.TextEdit] | None:
    source = document.source
    try:
        text = formatted(source)
    except CheckError:
        return None
    whole = document.positions.range(Span(source, 0, len(source.text)))
    return [types.TextEdit(whole, text)] if text != source.text else []


class _Session:
    def __init__(self, plugins: Sequence[str]) -> None:
        # Whole texts, because pygls misplaces an incremental edit below a form feed or a U+2028.
        full = types.TextDocumentSyncKind.Full
        self.server = LanguageServer("netdsl", VERSION, text_document_sync_kind=full)
        self.workspace = Workspace(plugins)
        self.workspace.on_stale = self._schedule
        self.is_shut_down = False
        self._stale: set[str] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._add_notifications()
        self._add_requests()

    def _on(self, method: str, handle: Callable[[Any], object], options: object = None) -> None:
        # pygls sets attributes on a handler, which a bound method would refuse.
        self.server.feature(method, options)(lambda params: handle(params))

    def _add_notifications(self) -> None:
        workspace = self.workspace
        self._on(types.INITIALIZED, self._initialized)
        self._on(types.SHUTDOWN, self._shut_down)
        self._on(types.TEXT_DOCUMENT_DID_OPEN, lambda p: self._put(p.text_document, p.text_document.text))
        self._on(types.TEXT_DOCUMENT_DID_CHANGE, self._changed)
        self._on(types.TEXT_DOCUMENT_DID_CLOSE, self._closed)
        self._on(types.TEXT_DOCUMENT_DID_SAVE, lambda p: workspace.file_changed(p.text_document.uri))
        self._on(types.WORKSPACE_DID_CHANGE_WATCHED_FILES, self._files_changed)

    def _add_requests(self) -> None:
        quick_fixes = types.CodeActionOptions([types.CodeActionKind.QuickFix])
        completing = types.CompletionOptions(trigger_characters=[".", '"'], resolve_provider=True)
        self._answer(types.TEXT_DOCUMENT_CODE_ACTION, problems.code_actions, quick_fixes)
        self._answer(types.TEXT_DOCUMENT_INLAY_HINT, hints.inlay_hints)
        self._answer(types.TEXT_DOCUMENT_HOVER, hover.hover)
        self._answer(types.TEXT_DOCUMENT_COMPLETION, completion.completions, completing)
        calling = types.SignatureHelpOptions(trigger_characters=["(", ","], retrigger_characters=["=", ")"])
        self._answer(types.TEXT_DOCUMENT_SIGNATURE_HELP, signatures.signature_help, calling)
        self._answer(types.TEXT_DOCUMENT_DEFINITION, navigation.definition)
        self._answer(types.TEXT_DOCUMENT_DOCUMENT_SYMBOL, navigation.outline)
        self._answer(types.TEXT_DOCUMENT_FORMATTING, _formatting)
        plugins = self.workspace.plugins
        self._on(types.COMPLETION_ITEM_RESOLVE, lambda item: completion.resolved(Registry(plugins), item))

    def _answer(self, method: str, feature: Callable[..., object], options: object = None) -> None:
        """A feature takes the document, and the offset or the span that the request is about."""

        def handle(params: Any) -> object:
            self.workspace.notice_changes_on_disk()
            if not (document := self.workspace.documents.get(params.text_document.uri)):
                return None
            if hasattr(params, "position"):
                return feature(document, document.positions.offset(document.source, params.position))
            if hasattr(params, "range"):
                return feature(document, document.positions.span(document.source, params.range))
            return feature(document)

        self._on(method, handle, options)

    def _can(self, capability: str) -> bool:
        found: object = self.server.client_capabilities
        for name in capability.split("."):
            found = getattr(found, name, None)
        return bool(found)

    def _initialized(self, params: types.InitializedParams) -> None:
        encoding = self.server.workspace.position_encoding or "utf-16"
        self.workspace.positions = Positions(getattr(encoding, "value", encoding))
        if self._can("workspace.did_change_watched_files.dynamic_registration"):
            watching = types.DidChangeWatchedFilesRegistrationOptions([types.FileSystemWatcher("**/*.net")])
            registration = types.Registration("imports", types.WORKSPACE_DID_CHANGE_WATCHED_FILES, watching)
            self.server.client_register_capability(types.RegistrationParams([registration]))
        self._poll()

    def _poll(self) -> None:
        asyncio.get_running_loop().call_later(_POLL_SECONDS, self._poll)
        self.workspace.notice_changes_on_disk()

    def _shut_down(self, params: None) -> None:
        self.is_shut_down = True

    def _put(self, document: Any, text: str) -> None:
        self.workspace.put(document.uri, text, document.version)

    def _changed(self, params: types.DidChangeTextDocumentParams) -> None:
        for change in params.content_changes[-1:]:
            self._put(params.text_document, change.text)

    def _closed(self, params: types.DidCloseTextDocumentParams) -> None:
        uri = params.text_document.uri
        self.workspace.close(uri)
        self.server.text_document_publish_diagnostics(types.PublishDiagnosticsParams(uri, []))

    def _files_changed(self, params: types.DidChangeWatchedFilesParams) -> None:
        for change in params.changes:
            self.workspace.file_changed(change.uri)

    def _schedule(self, uri: str) -> None:
        self._stale.add(uri)
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(_GATHERING_SECONDS, self._publish)

    def _publish(self) -> None:
        documents = self.workspace.documents
        while self._stale:
            if document := documents.get(self._stale.pop()):
                found = problems.diagnostics(document)
                self._report(document, found)
                asyncio.get_running_loop().call_later(_PAUSE_SECONDS, self._advise, document, found)
        # An edit changes the hints of other files too, when open files import each other.
        is_linked = any(self.workspace.importers(document.real_path) for document in documents.values())
        if is_linked and self._can("workspace.inlay_hint.refresh_support"):
            self.server.workspace_inlay_hint_refresh(None)

    def _advise(self, document: Document, shown: list[types.Diagnostic]) -> None:
        is_current = self.workspace.documents.get(document.uri) is document
        if is_current and (found := problems.diagnostics(document, advised=True)) != shown:
            self._report(document, found)

    def _report(self, document: Document, found: list[types.Diagnostic]) -> None:
        report = types.PublishDiagnosticsParams(document.uri, found, document.version)
        self.server.text_document_publish_diagnostics(report)
