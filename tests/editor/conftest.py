"""One real server, spoken to over stdio with the capabilities of a real editor."""

import pytest
import pytest_lsp
from lsprotocol import types

from tests.editor.editing import Editor, server_config


@pytest_lsp.fixture(scope="session", config=server_config())
async def client(lsp_client: pytest_lsp.LanguageClient):
    capabilities = pytest_lsp.client_capabilities("visual-studio-code")
    await lsp_client.initialize_session(types.InitializeParams(capabilities))
    yield
    await lsp_client.shutdown_session()


@pytest.fixture
def editor(client, tmp_path):
    editor = Editor(client, tmp_path)
    yield editor
    for name in list(editor.texts):
        editor.close(name)
