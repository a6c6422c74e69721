"""The time from an edit to fresh diagnostics and hints, and `netdsl fmt` beside `netdsl check`."""

import json
import subprocess
from collections.abc import Callable
from itertools import count
from typing import Any

from measuring import (
    EXAMPLES,
    hndl_check_command,
    netdsl_command,
    print_table,
    process,
    race,
    ratio,
    scratch_folder,
)


class Client:
    """Speaks bare JSON to `netdsl lsp`, so that the time is the server's and not a client library's."""

    def __init__(self, server: "subprocess.Popen[bytes]") -> None:
        assert server.stdin and server.stdout
        self.writer, self.reader = server.stdin, server.stdout
        self.numbers = count(1)
        self.send("initialize", {"processId": None, "rootUri": None, "capabilities": {}}, id=0)
        self.receive()
        self.send("initialized", {})

    def send(self, method: str, params: object, **more: int) -> None:
        body = json.dumps({"jsonrpc": "2.0", "method": method, "params": params, **more}).encode()
        self.writer.write(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
        self.writer.flush()

    def receive(self) -> Any:
        headers = dict(line.split(b": ") for line in iter(self.reader.readline, b"\r\n"))
        return json.loads(self.reader.read(int(headers[b"Content-Length"])))

    def editing(self, text: str, errors: int = 0) -> Callable[[], None]:
        """A contender that changes a file, and waits for its diagnostics and all its hints."""
        uri = (scratch_folder() / f"{next(self.numbers)}.net").as_uri()
        opened = {"uri": uri, "languageId": "netdsl", "version": 0, "text": text}
        self.send("textDocument/didOpen", {"textDocument": opened})
        self.receive()
        whole = {"start": {"line": 0, "character": 0}, "end": {"line": text.count("\n"), "character": 0}}

        def edit() -> None:
            number = next(self.numbers)
            document, changes = {"uri": uri, "version": number}, [{"text": f"{text}# edit {number}\n"}]
            self.send("textDocument/didChange", {"textDocument": document, "contentChanges": changes})
            self.send("textDocument/inlayHint", {"textDocument": {"uri": uri}, "range": whole}, id=number)
            hints, report = sorted((self.receive(), self.receive()), key=lambda message: "method" in message)
            assert hints["result"] and len(report["params"]["diagnostics"]) == errors

        return edit


def long_program(lines: int) -> str:
    """Each `linear` has a width of its own, so that no solution is used twice."""
    layers = [f"linear({8 + line}, bias=False)" if line % 2 else "relu()" for line in range(1, lines)]
    return "\n".join(["input x: [B, 16]", *layers, ""])


def edits(client: Client) -> None:
    gpt2 = (EXAMPLES / "gpt2.net").read_text()
    contenders = {
        "gpt2.net": client.editing(gpt2),
        "gpt2.net with a misspelt keyword": client.editing(
            gpt2.replace("bias=False", "bais=False"), errors=1
        ),
        "resnet50.net": client.editing((EXAMPLES / "resnet50.net").read_text()),
    }
    timings = race({**contenders, "hndl": process(hndl_check_command())})
    rows = [(name, timings[name], ratio(timings["hndl"], timings[name])) for name in contenders]
    title = f"From an edit to diagnostics and hints. One `hndl check` takes {timings['hndl']}."
    print_table(title, ("File", "Time", "Faster than `hndl check`"), rows)

    sizes = race({str(lines): client.editing(long_program(lines)) for lines in (250, 500, 1000, 2000)})
    growth = [
        (lines, timing, f"{timing.median / int(lines) * 1e6:.0f} us") for lines, timing in sizes.items()
    ]
    print_table("The same for longer files", ("Lines", "Time", "For each line"), growth)


def formatting_row(name: str, text: str) -> tuple[object, ...]:
    path = scratch_folder() / name

    def rewrite() -> None:
        path.write_text(text.replace(", ", " ,"))
        process(netdsl_command("fmt", path))()

    timings = race({"fmt": rewrite, "check": process(netdsl_command("check", path))})
    return name, timings["fmt"], timings["check"], ratio(timings["fmt"], timings["check"])


def formatting() -> None:
    programs = {"gpt2.net": (EXAMPLES / "gpt2.net").read_text(), "2000_lines.net": long_program(2000)}
    rows = [formatting_row(name, text) for name, text in programs.items()]
    print_table("Formatting, whole process", ("File", "`fmt`", "`check`", "Ratio"), rows)


def main() -> None:
    with subprocess.Popen(netdsl_command("lsp"), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        edits(Client(server))
    formatting()


if __name__ == "__main__":
    main()
