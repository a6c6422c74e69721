from netdsl.tools.cli import run

run()
