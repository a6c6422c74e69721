"""Turns the IR into `.net` text. `netdsl.printer.program.print_net` is the entry point."""
