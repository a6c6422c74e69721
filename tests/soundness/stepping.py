"""Runs a solved graph one layer at a time, without the code generator, and checks every printed shape."""

import operator
from importlib import import_module
from pkgutil import resolve_name

import torch

from netdsl.ir.nodes import BlockCall
from netdsl.ir.walking import calls_in
from netdsl.operators.lowering import Lowering, Port, Unless
from netdsl.shapes.dims import Poly, evaluate

SIGNS = {"+": "add", "-": "sub", "*": "mul", "/": "truediv", "@": "matmul", "**": "pow", "//": "floordiv"}
SIGNS |= {"%": "mod", "&": "and_", "|": "or_", "^": "xor"}
SIGNS |= {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
PREFIXES = {"nn": "torch.nn", "F": "torch.nn.functional"}


def find(target):
    if ":" in target:
        file, name = target.split(":")
        return getattr(import_module(f"netdsl.ops.{file[:-3].replace('/', '.')}"), name)
    root, _, rest = target.partition(".")
    return resolve_name(f"{PREFIXES.get(root, root)}:{rest}")


class Stepper:
    def __init__(self, model, sizes, dtype):
        self.model, self.sizes, self.dtype = model, sizes, dtype
        #: The tensors that no input, weight or noise went into, and whether the last layer indexed by those.
        self.constants, self.indices_are_constant = set(), False

    def block(self, block, inputs, prefix=""):
        values = dict(zip(block.parameters, inputs, strict=True))
        for step in calls_in(block.body):
            given = [values[tensor] for tensor in step.inputs]
            if step.block:
                results = self.block(
                    step.block, given, prefix if isinstance(step, BlockCall) else f"{prefix}{step.path}."
                )
            else:
                layer = step.operation
                ints = [x for x in given if not x.is_floating_point() and x.dtype != torch.bool]
                indices = [x for x, port in zip(given, layer.ports, strict=True) if "ind" in port] or ints[
                    -1:
                ]
                self.indices_are_constant = bool(indices) and self.constants.issuperset(indices)
                results = self.value(layer.operator.torch(layer.args), layer, given, prefix + step.path)
                results = [results] if isinstance(results, torch.Tensor) else results
                if self.constants.issuperset(given) and not (layer.weights or "rand" in step.kind):
                    self.constants.update(results)
            for tensor, result in zip(step.outputs, results, strict=True):
                assert list(result.shape) == [evaluate(dim, self.sizes) for dim in tensor.shape], step.path
                assert result.dtype == getattr(torch, tensor.type.dtype), step.path
                values[tensor] = result
        return [values[tensor] for tensor in block.results]

    def value(self, code, layer, given, path):
        def part(item):
            return self.value(item, layer, given, path)

        if isinstance(code, Port):
            return given[code.slot]
        if isinstance(code, Unless):
            return part(code.value)
        if isinstance(code, Poly):
            return evaluate(code, self.sizes)
        if isinstance(code, slice):
            return slice(part(code.start), part(code.stop), part(code.step))
        if not isinstance(code, Lowering):
            return type(code)(map(part, code)) if type(code) in (tuple, list) else code
        if code.form == "uncalled":
            if layer.operator.is_tensor:
                return self.model.state_dict()[path]
            return self.loaded(self.value(code.args[0], layer, None, path), path)
        if code.form == "new" and given is not None:
            return self.run(self.loaded(self.value(code, layer, None, path), path), layer, given)
        args = list(map(part, code.args))
        keywords = {
            k: part(v) for k, v in code.keywords if not (isinstance(v, Unless) and v.value == v.default)
        }
        return {
            "new": lambda: find(code.target)(*args, **keywords),
            "call": lambda: find(code.target)(*args, **keywords),
            "called_with": lambda: args[0](*args[1:], **keywords),
            "reference": lambda: find(code.target),
            "method": lambda: getattr(args[0], code.target)(*args[1:], **keywords),
            "infix": lambda: getattr(operator, SIGNS[code.target])(*args),
            "literal": lambda: {"None": None, "...": ...}[code.target],
            "negate": lambda: -args[0] if code.target == "-" else ~args[0],
            "subscript": lambda: args[0][tuple(args[1:]) if len(args) > 2 else args[1]],
        }[code.form]()

    def loaded(self, module, path):
        module.to(self.dtype).eval().load_state_dict(self.model.get_submodule(path).state_dict())
        return module

    def run(self, module, layer, given):
        ports = {port.name: port for port in layer.operator.declared.inputs}
        named = sorted(zip(layer.ports, given, strict=True), key=lambda pair: list(ports).index(pair[0]))
        optional = {name: tensor for name, tensor in named if ports[name].optional}
        return module(*(tensor for name, tensor in named if name not in optional), **optional)
