import os
import subprocess
import sys

import pytest

from netdsl.tools.cli import main

MESSY, NEAT = "linear( 8 )#größe\n", "linear(8)  # größe\n"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_folder_is_formatted_and_neat_files_are_not_written(tmp_path, capsys):
    (messy := tmp_path / "messy.net").write_text(MESSY)
    (neat := tmp_path / "neat.net").write_text(NEAT)
    messy.chmod(0o640)
    inode = neat.stat().st_ino
    assert main(["fmt", "."]) == 0
    assert capsys.readouterr().out == "reformatted ./messy.net\n"
    assert (messy.read_text(), messy.stat().st_mode & 0o777, neat.stat().st_ino) == (NEAT, 0o640, inode)


@pytest.mark.parametrize(("flag", "shown"), [("--check", "would reformat m.net\n"), ("--diff", f"+{NEAT}")])
def test_checking_changes_nothing(tmp_path, capsys, flag, shown):
    (path := tmp_path / "m.net").write_text(MESSY)
    assert main(["fmt", flag, "m.net"]) == 1
    assert shown in capsys.readouterr().out
    assert path.read_text() == MESSY
    path.write_text(NEAT)
    assert main(["fmt", flag, "m.net"]) == 0


@pytest.mark.parametrize("data", [b"relu( )\nlinear(8\n", b"relu( )  # \xff\n"])
def test_a_file_that_does_not_parse_is_untouched_and_stops_no_other(tmp_path, capsys, data):
    (broken := tmp_path / "a.net").write_bytes(data)
    (other := tmp_path / "b.net").write_text(MESSY)
    assert main(["fmt", "a.net", "b.net"]) == 1
    assert "error[E_SYNTAX]" in capsys.readouterr().err
    assert (broken.read_bytes(), other.read_text()) == (data, NEAT)


def test_a_missing_file_is_named(capsys):
    assert main(["fmt", "absent.net"]) == 2
    assert "absent.net: No such file" in capsys.readouterr().err


def test_a_failed_write_leaves_the_file_whole(tmp_path, monkeypatch, capsys):
    def refuse(*paths):
        raise OSError("the disk is full")

    (path := tmp_path / "m.net").write_text(MESSY)
    monkeypatch.setattr(os, "replace", refuse)
    assert main(["fmt", "m.net"]) == 2
    assert "the disk is full" in capsys.readouterr().err
    assert (path.read_text(), os.listdir()) == (MESSY, ["m.net"])


def test_windows_line_ends_and_links_are_kept(tmp_path):
    (path := tmp_path / "m.net").write_bytes(b"relu( )\r\nrelu()\r\n")
    (link := tmp_path / "link.net").symlink_to(path)
    assert main(["fmt", "link.net"]) == 0
    assert link.is_symlink()
    assert path.read_bytes() == b"relu()\r\nrelu()\r\n"


def test_stdin_goes_to_stdout_as_utf8_and_torch_is_not_imported():
    command = [sys.executable, "-X", "importtime", "-m", "netdsl", "fmt", "-"]
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    result = subprocess.run(command, input=MESSY.encode(), capture_output=True, env=environment, check=True)
    assert result.stdout == NEAT.encode()
    assert b"torch" not in result.stderr


def test_the_diff_is_a_patch_that_formats_the_file(tmp_path, capsys):
    (path := tmp_path / "m.net").write_text("if a:\n\trelu( )\n\n\nrelu()")
    assert main(["fmt", "--diff", "m.net"]) == 1
    subprocess.run(["git", "apply", "-p0"], input=capsys.readouterr().out.encode(), check=True)
    assert path.read_text() == "if a:\n    relu()\n\nrelu()\n"
