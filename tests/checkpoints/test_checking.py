"""`netdsl check --weights`, on files and on a stand-in for the Hub."""

import json
import os
import subprocess
import sys
import threading
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from safetensors.torch import save, save_file

from netdsl.tools.cli import main

PROGRAM = """
param classes = 3
input: [B, 100000]
linear(2, name="body")
linear(classes, name="head")
weights vendor: {"fc": "head", "step": None}
"""
BODY = {"body.weight": torch.ones(2, 100000), "body.bias": torch.ones(2)}
HEAD = {"fc.weight": torch.ones(3, 2), "fc.bias": torch.ones(3), "step": torch.tensor(5)}
COMMIT = "1" * 40


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.net").write_text(PROGRAM)
    save_file(BODY | HEAD, tmp_path / "w.safetensors")


def python(code, **environment):
    clean = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env=clean | environment
    )
    assert result.returncode == 0, result.stderr
    return result.stdout + result.stderr


def test_a_fit_is_reported_under_the_table(capsys):
    assert main(["check", "m.net", "--weights", "w.safetensors"]) == 0
    last = capsys.readouterr().out.splitlines()[-1]
    assert last == "Weights: w.safetensors fits as `vendor` (4 tensors to load, 1 ignored)"


def test_a_misfit_fails_until_its_layer_is_skipped(capsys):
    arguments = ["check", "m.net", "--weights", ".", "--set", "classes=7", "--format", "json"]
    assert main(arguments) == 1
    (error,) = json.loads(capsys.readouterr().out)["diagnostics"]
    assert (error["code"], error["line"]) == ("E_WEIGHTS", 5)
    assert main([*arguments, "--skip", "head"]) == 0
    assert json.loads(capsys.readouterr().out)["weights"]["skipped"] == ["head.weight", "head.bias"]


def test_another_depth_is_named(tmp_path, capsys):
    (tmp_path / "m.net").write_text('input: [B, 2]\nfor _ in range(5):\n    linear(2, bias=False, name="h")')
    save_file({f"h.{index}.weight": torch.ones(2, 2) for index in range(3)}, "w.safetensors")
    assert main(["check", "m.net", "--weights", "w.safetensors"]) == 1
    report = capsys.readouterr().err
    assert "is missing 2 weights: `h.3.weight` [2, 2] (and 1 more like it)" in report
    assert "the checkpoint has 3 of `h` and the network 5" in report


def test_keys_cannot_act_on_the_terminal(capsys):
    save_file(BODY | HEAD | {"\x1b[2J": torch.ones(1)}, "w.safetensors")
    assert main(["check", "m.net", "--weights", "w.safetensors"]) == 1
    assert "`\\x1b[2J`" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--weights", "absent.safetensors"], "No such file"),
        (["--weights", "m.net"], "not a safetensors file"),
        (["--weights", "w.pt"], "has no header"),
        (["--skip", "head"], "needs --weights"),
    ],
)
def test_an_unusable_source_is_status_2(flags, words, capsys):
    torch.save(HEAD, "w.pt")
    assert main(["check", "m.net", *flags]) == 2
    assert words in capsys.readouterr().err


def test_only_what_is_needed_is_imported():
    python("""
import sys
from netdsl.tools.cli import main
assert main(["check", "m.net"]) == 0
assert [name for name in sys.modules if "netdsl.checkpoints." in name] == []
assert main(["check", "m.net", "--weights", "w.safetensors"]) == 0
assert not {"torch", "numpy", "safetensors", "huggingface_hub"} & sys.modules.keys()
""")


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        revision, _, name = self.path.partition("/resolve/")[2].partition("/")
        error = "EntryNotFound" if revision in ("main", "v2", COMMIT) else "RevisionNotFound"
        error = error if "/owner/model/" in self.path else "RepoNotFound"
        data = self.server.files.get(name) if error == "EntryNotFound" else None
        if data and (wanted := self.headers["Range"]):
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            data = data[first : last + 1]
        self.send_response(404 if data is None else 200)
        if data is None:
            self.send_header("X-Error-Code", error)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{sha256(data or b"").hexdigest()}"')
        self.send_header("Content-Length", str(len(data or b"")))
        self.end_headers()
        if self.command == "GET" and data:
            self.server.sent += len(data)
            self.wfile.write(data)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        shards = {"1.safetensors": BODY, "2.safetensors": HEAD}
        index = {"weight_map": {key: name for name, tensors in shards.items() for key in tensors}}
        server.files = {name: save(tensors) for name, tensors in shards.items()}
        server.files["model.safetensors.index.json"] = json.dumps(index).encode()
        server.sent = 0
        server.environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "cache"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def checking(name, status):
    return f"""
import sys
from netdsl.tools.cli import main
assert main(["check", "m.net", "--weights", "{name}"]) == {status}
assert "torch" not in sys.modules
"""


def test_a_repository_is_checked_from_its_headers_and_later_from_the_cache(hub):
    assert "owner/model fits" in python(checking("owner/model", 0), **hub.environment)
    assert hub.sent < BODY["body.weight"].nbytes / 4
    python(
        'import netdsl; assert netdsl.load("m.net").build(weights="owner/model").head.bias.sum() == 3',
        **hub.environment,
    )
    assert "owner/model fits" in python(checking("owner/model", 0), **hub.environment, HF_HUB_OFFLINE="1")


def test_an_unknown_repository_is_a_clear_error(hub):
    report = python(checking("owner/other", 2), **hub.environment)
    assert "owner/other is not a file or folder here" in report
    assert "Traceback" not in report


ADDRESSES = """
import netdsl, pytest
from netdsl.tools.cli import main
net = netdsl.load("m.net")
for name in ("/unet", "@v2/unet/", "/unet@v2", "/unet/diffusion_pytorch_model.safetensors", "/deep/er"):
    assert main(["check", "m.net", "--weights", f"hf://owner/model{name}"]) == 0
    assert net.build(weights=f"hf://owner/model{name}").head.bias.sum() == 3
for name, words in [("@v3", "has no revision `v3`"), ("/a.safetensors", "has no file a.safetensors")]:
    assert main(["check", "m.net", "--weights", f"hf://owner/model{name}"]) == 2
    with pytest.raises(netdsl.CheckpointError, match=words):
        net.build(weights=f"hf://owner/model{name}")
assert main(["check", "relu.net", "--weights", "hf://owner/model/unet"]) == 1
with pytest.raises(netdsl.CheckError, match="hidden_act"):
    netdsl.load("relu.net").build(weights="hf://owner/model/unet")
"""


def test_files_folders_revisions_and_configs_of_a_repository(hub, tmp_path):
    (tmp_path / "relu.net").write_text(PROGRAM.replace('"body")', '"body")\nrelu()'))
    hub.files |= {f"deep/er/{name}": data for name, data in hub.files.items()}
    hub.files["unet/diffusion_pytorch_model.safetensors"] = save(BODY | HEAD)
    hub.files["unet/config.json"] = b'{"hidden_act": "gelu"}'
    assert "owner/model has no revision `v3`" in python(ADDRESSES, **hub.environment)
