"""Runs the `.net` blocks that composite operators stand for."""

import os
from functools import cache
from typing import Any

from netdsl.builder.builder import Builder
from netdsl.builder.drafts import Tensor
from netdsl.evaluator.imports import Imports
from netdsl.evaluator.options import Options
from netdsl.evaluator.statements import Interpreter
from netdsl.evaluator.values import Environment
from netdsl.operators.declaration import Operator
from netdsl.syntax.parser import Program, parse
from netdsl.syntax.reading import read_file


@cache
def _parsed(path: str) -> Program:
    return parse(read_file(path, os.path.basename(path)))


class CompositeBlocks:
    """What any front end passes to `Builder.finish`."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._libraries: dict[str, Environment] = {}

    def __call__(self, builder: Builder, operator: Operator, values: dict[str, Any]) -> Any:
        assert operator.block is not None
        file, _, name = operator.block.partition(":")
        path = os.path.join(operator.folder, file)
        interpreter = Interpreter(builder, self._options)
        if path not in self._libraries:
            program = _parsed(path)
            self._libraries[path] = Imports(interpreter, program.source).load(program, {}).environment
        block = self._libraries[path].callables[name]
        values = {
            name: values[name] if name in values else block.defaults[name] for name in block.parameter_names
        }
        builder.root.arguments = {name: value for name, value in values.items() if type(value) is not Tensor}
        return interpreter.calls.run_block(block, values)
