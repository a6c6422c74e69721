"""What a person does in an editor. In the texts, `|` marks the cursor."""

import asyncio
import re
import sys
from contextlib import asynccontextmanager

import pytest
import pytest_lsp
from lsprotocol import types

in_session = pytest.mark.asyncio(loop_scope="session")
_UNITS = {"utf-8": ("utf-8", 1), "utf-16": ("utf-16-le", 2), "utf-32": ("utf-32-le", 4)}


def _client():
    client = pytest_lsp.make_test_lsp_client()
    client.requests = []
    for method in (types.CLIENT_REGISTER_CAPABILITY, types.WORKSPACE_INLAY_HINT_REFRESH):
        client.feature(method)(lambda params, method=method: client.requests.append(method))
    return client


def server_config(*flags):
    return pytest_lsp.ClientServerConfig(
        [sys.executable, "-m", "netdsl", "lsp", *flags], client_factory=_client
    )


@asynccontextmanager
async def own_editor(folder, *flags, capabilities=None, **settings):
    client = await server_config(*flags).start()
    params = types.InitializeParams(
        capabilities or types.ClientCapabilities(), root_uri=folder.as_uri(), **settings
    )
    result = await client.initialize_session(params)
    try:
        yield Editor(client, folder, result.capabilities.position_encoding)
    finally:
        await client.shutdown_session()
        await client.stop()


class Editor:
    def __init__(self, client, folder, encoding="utf-16"):
        self.client, self.folder = client, folder
        self.codec, self.unit = _UNITS[encoding]
        self.texts = {}
        self.version = 0

    def uri(self, name="model.net"):
        return name if name.startswith("untitled:") else (self.folder / name).as_uri()

    def document(self, name="model.net"):
        return types.TextDocumentIdentifier(self.uri(name))

    def write(self, text, name="model.net"):
        """Types a text into a buffer, without saving it."""
        self.version += 1
        self.client.diagnostics.pop(self.uri(name), None)
        if name in self.texts:
            document = types.VersionedTextDocumentIdentifier(self.version, self.uri(name))
            change = types.TextDocumentContentChangeWholeDocument(text)
            self.client.text_document_did_change(types.DidChangeTextDocumentParams(document, [change]))
        else:
            item = types.TextDocumentItem(self.uri(name), "netdsl", self.version, text)
            self.client.text_document_did_open(types.DidOpenTextDocumentParams(item))
        self.texts[name] = text

    def close(self, name="model.net"):
        del self.texts[name]
        self.client.text_document_did_close(types.DidCloseTextDocumentParams(self.document(name)))

    async def problems(self, name="model.net"):
        """Waits for the next diagnostics of a file."""
        async with asyncio.timeout(120):
            while self.uri(name) not in self.client.diagnostics:
                await self.client.wait_for_notification(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)
        return list(self.client.diagnostics.pop(self.uri(name)))

    async def check(self, text, name="model.net"):
        self.write(text, name)
        return await self.problems(name)

    def position(self, before):
        *above, line = re.split(r"\r\n|\n", before)
        return types.Position(len(above), len(line.encode(self.codec)) // self.unit)

    def offset(self, text, position):
        lines = re.findall(r"[^\n]*\n|[^\n]*\Z", text)
        start = lines[position.line].encode(self.codec)[: position.character * self.unit].decode(self.codec)
        return len("".join(lines[: position.line]) + start)

    def covered(self, range, text=None):
        text = text or self.texts["model.net"]
        return text[self.offset(text, range.start) : self.offset(text, range.end)]

    def applied(self, edits, name="model.net"):
        text = self.texts[name]
        for edit in sorted(edits, key=lambda edit: edit.range.start, reverse=True):
            start, end = self.offset(text, edit.range.start), self.offset(text, edit.range.end)
            text = text[:start] + edit.new_text + text[end:]
        return text

    def everything(self, name="model.net"):
        return types.Range(types.Position(0, 0), self.position(self.texts[name]))

    def at(self, marked):
        before, _, after = marked.partition("|")
        self.write(before + after)
        return {"text_document": self.document(), "position": self.position(before)}

    async def hints(self, name="model.net", range=None):
        params = types.InlayHintParams(self.document(name), range or self.everything(name))
        return await self.client.text_document_inlay_hint_async(params)

    async def with_hints(self, name="model.net"):
        """The text as it is shown, with each hint between `<` and `>`."""
        hints = await self.hints(name)
        edits = [types.TextEdit(types.Range(h.position, h.position), f"<{h.label}>") for h in hints]
        return self.applied(edits, name)

    async def actions(self, range, name="model.net"):
        params = types.CodeActionParams(self.document(name), range, types.CodeActionContext([]))
        return await self.client.text_document_code_action_async(params)

    async def hover(self, marked):
        found = await self.client.text_document_hover_async(types.HoverParams(**self.at(marked)))
        return found and found.contents.value

    async def completions(self, marked):
        items = await self.client.text_document_completion_async(types.CompletionParams(**self.at(marked)))
        return {item.label: item for item in sorted(items, key=lambda item: item.sort_text or "")}

    async def signature(self, marked):
        return await self.client.text_document_signature_help_async(
            types.SignatureHelpParams(**self.at(marked))
        )

    async def definition(self, marked):
        return await self.client.text_document_definition_async(types.DefinitionParams(**self.at(marked)))

    async def formatting(self):
        params = types.DocumentFormattingParams(self.document(), types.FormattingOptions(2, False))
        return await self.client.text_document_formatting_async(params)
