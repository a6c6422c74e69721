import json
import subprocess
import sys
from pathlib import Path

import pytest
import pytest_lsp
from lsprotocol import types

from netdsl.tools.cli import main
from tests.editor.editing import in_session, own_editor

GPT2 = (Path(__file__).parents[2] / "examples/gpt2.net").read_text()
PLUGIN = '''
from pathlib import Path
from netdsl.operators import Operator, call

Path(__file__).with_name("loaded").touch()
print("Content-Length: 5\\r\\n\\r\\nnoise", flush=True)

class Twirl(Operator):
    """Gives the sine."""

    identity = "twirl@1"
    ports = "x[B, ...] -> out[B, ...]"
    examples = ("input x: [B, 4]\\ntwirl()",)

    def torch(self, a):
        return call("torch.sin", a.x)
'''


@in_session
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
async def test_positions_are_right_after_text_that_is_not_ascii(tmp_path, encoding):
    general = types.GeneralClientCapabilities(position_encodings=[encoding])
    head = "# 🙂 a\u2028b\x0c\r\ninput x: [B, 4]\r\n"
    line = 'größe = len("🙂é🙂"); linear(größe)'
    async with own_editor(tmp_path, capabilities=types.ClientCapabilities(general=general)) as editor:
        assert editor.codec.startswith(encoding)
        (shown,) = await editor.check(f"{head}{line}; rellu()\r\n")
        assert editor.covered(shown.range) == "rellu"
        (action,) = await editor.actions(shown.range)
        assert editor.applied(action.edit.changes[editor.uri()]) == f"{head}{line}; relu()\r\n"
        assert f"{line}<-> [B, 3]>; " in await editor.with_hints()
        assert editor.covered((await editor.definition(f"{head}{line[:-2]}|e)")).range) == "größe"


@in_session
async def test_formatting_rewrites_the_buffer_unless_it_does_not_parse(editor):
    editor.write("linear( 8 )#🙂\nrelu( )")
    editor.write(editor.applied(await editor.formatting()))
    assert editor.texts["model.net"] == "linear(8)  # 🙂\nrelu()\n"
    assert not await editor.formatting()
    editor.write("relu( )\nlinear(")
    assert await editor.formatting() is None


@in_session
async def test_every_request_is_answered_while_a_program_is_typed(editor):
    for end in range(0, len(GPT2), 13):
        marked = f"{GPT2[:end]}|"
        for request in (editor.hover, editor.signature, editor.definition):
            await request(marked)
        shown = await editor.with_hints()
    assert 'layer(keep=keep, name="h")<-> [B, T, 768]>' in shown
    assert not editor.client.messages


@in_session
async def test_a_plugin_loads_only_from_the_command_line(tmp_path):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    (tmp_path / "pyproject.toml").write_text('[tool.netdsl]\nplugins = ["plugin.py"]\n')
    text = "input x: [B, 4]\ntwirl()\n"
    async with own_editor(tmp_path, initialization_options={"plugins": ["plugin.py"]}) as editor:
        shown = await editor.check(f'from "plugin.py" import Twirl  # plugin: plugin.py\n{text}')
        assert [found.code for found in shown] == ["E_IMPORT", "E_OPERATOR"]
        assert "twirl" not in await editor.completions("tw|")
        assert not (tmp_path / "loaded").exists()
    async with own_editor(tmp_path, "--stdio", "--plugin", str(tmp_path / "plugin.py")) as editor:
        assert await editor.check(text) == []
        assert "Gives the sine." in await editor.hover("tw|irl()")


@in_session
async def test_an_editor_that_can_is_asked_to_watch_files_and_to_refresh_hints(tmp_path):
    capabilities = pytest_lsp.client_capabilities("neovim")
    capabilities.workspace.did_change_watched_files = types.DidChangeWatchedFilesClientCapabilities(True)
    async with own_editor(tmp_path, capabilities=capabilities) as editor:
        await editor.check("def f(x):\n    relu()\n", "blocks.net")
        await editor.check('from "blocks.net" import f\ninput x: [B, 4]\nf()\n')
        await editor.hints()
        assert editor.client.requests == [
            types.CLIENT_REGISTER_CAPABILITY,
            types.WORKSPACE_INLAY_HINT_REFRESH,
        ]


def test_without_pygls_the_message_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "pygls", None)
    assert main(["lsp"]) == 2
    assert 'pip install ".[lsp]"' in capsys.readouterr().err


def test_the_server_ends_quietly_when_the_editor_vanishes_and_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "netdsl", "lsp"]
    result = subprocess.run(command, input="", capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout) == (1, "")
    assert "Traceback" not in result.stderr and "torch" not in result.stderr


@pytest.mark.parametrize(("methods", "status"), [(["shutdown", "exit"], 0), (["exit"], 1)])
def test_the_exit_status_tells_whether_a_shutdown_came_first(methods, status):
    start = {"id": 1, "method": "initialize", "params": {"processId": None, "capabilities": {}}}
    messages = [start, *({"method": m} | ({"id": 2} if m == "shutdown" else {}) for m in methods)]
    bodies = [json.dumps({"jsonrpc": "2.0", **message}) for message in messages]
    command = [sys.executable, "-m", "netdsl", "lsp"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as server:
        # An editor leaves the pipe open until the server has gone.
        server.stdin.write("".join(f"Content-Length: {len(b)}\r\n\r\n{b}" for b in bodies).encode())
        server.stdin.flush()
        assert (server.wait(120), server.stderr.read()) == (status, b"")


@in_session
async def test_an_import_that_changes_on_disk_is_noticed_without_file_watching(tmp_path):
    blocks = tmp_path / "blocks.net"
    async with own_editor(tmp_path) as editor:
        shown = await editor.check('from "blocks.net" import f\ninput x: [B, 4]\nf()\n')
        assert [found.code for found in shown] == ["E_IMPORT"]
        blocks.write_text("def f(x):\n    linear(7)\n")
        while await editor.problems():
            pass
        blocks.write_text("def f(x):\n    linear(19)\n")
        assert "[B, 19]" in await editor.with_hints()
