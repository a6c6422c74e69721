from netdsl.cli import run

run()
