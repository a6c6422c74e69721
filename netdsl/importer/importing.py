"""`from_torch`: captures a module, writes it as a program, and compares the two."""

import logging
import random
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from netdsl.api import check_source, make_options
from netdsl.diagnostics.source import Source, Span, printable
from netdsl.importer import branches, verifying
from netdsl.importer.batching import with_batch
from netdsl.importer.capture import Capture, ModuleFailed, Plan, settle
from netdsl.importer.constants import spell_constants
from netdsl.importer.copies import copied, fill_unsaved_buffers, in_mode
from netdsl.importer.example import Example, Shapes, alike
from netdsl.importer.externs import CannotBeExtern
from netdsl.importer.failures import blaming, crash_report, narrower_plan, refusal
from netdsl.importer.idioms import recognise
from netdsl.importer.notes import (
    extern_notes,
    notes_on,
    notes_on_replaced,
    notes_on_training,
    saved_buffers,
    told,
)
from netdsl.importer.places import forget_sources, users_place
from netdsl.importer.recording import Unsupported
from netdsl.importer.running import Runner
from netdsl.importer.sizes import Restart
from netdsl.importer.trace import ExternBlock, ModuleCall, Note, StaysFrozen, Trace
from netdsl.importer.training import first_difference
from netdsl.importer.writing import write_program
from netdsl.network import Network
from netdsl.runtime.progress import progress

_HALVES = (torch.float16, torch.bfloat16)
#: A module that differs in training becomes an extern block only if it has less of the weights than this.
_SMALL_SHARE = 0.25
_IN_TRAINING = "in training mode"


class Imported(NamedTuple):
    network: Network
    #: What the user should be told.
    notes: list[Note]


def from_torch(
    module: nn.Module, args: Sequence[Any] | torch.Tensor = (), kwargs: Mapping[str, Any] | None = None
) -> Network:
    """The network that computes what `module(*args, **kwargs)` does, at every size that it can be kept for.

    Its `source` is a program, and `build(weights=module)` loads the weights. The module is not changed.
    Raises `CheckError` if the module fails on these arguments, or if the program's results would differ.
    """
    if not isinstance(module, nn.Module):
        advice = "; make an instance of it first" if isinstance(module, type) else ""
        raise TypeError(f"from_torch takes a torch module, not {type(module).__name__}{advice}")
    module = unwrapped(module)
    args = args if isinstance(args, tuple | list) else (args,)
    try:
        example = Example.of(module, args, kwargs or {})
    except TypeError as error:
        raise TypeError(f"`{type(module).__name__}.forward` does not take these arguments: {error}") from None
    if not example.tensors:
        raise TypeError(
            "from_torch needs an example of the inputs, as in `from_torch(module, (torch.randn(2, 16),))`"
        )
    with blaming(module, (caller := users_place()) and caller.span):
        imported = import_module(module, example)
    for note in imported.notes:
        warnings.warn(printable(told(note)), stacklevel=2)
    return imported.network


def unwrapped(module: nn.Module) -> nn.Module:
    """What `torch.compile` and the data-parallel wrappers hold."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    inner = dict(module.named_children()).get("_orig_mod")
    return module if inner is None else unwrapped(inner)


def import_module(module: nn.Module, example: Example, shapes: Shapes | None = None) -> Imported:
    """`shapes` says which axes are to be free, and names them. Otherwise all are that can be."""
    with _own_random_numbers(), progress(f"Importing {type(module).__name__}") as report:
        twin, example, half = _twin(module, example)
        problem = None
        for is_plain in (False, True):
            found = _captured(twin, example, shapes, report, is_plain=is_plain)
            try:
                report("writing")
                trace = _translated(found.trace, is_plain=is_plain)
                notes = trace.notes = [
                    *trace.notes,
                    *notes_on(found, shapes, half),
                    *notes_on_training(module),
                ]
                network = check_source(Source(write_program(trace)), make_options())
                if not verifying.has_too_many_weights(twin):
                    report("comparing")
                    verifying.compare(network, trace, twin, example, found.plan.shapes)
            except (Exception, Restart) as error:  # Whatever went wrong, the plain way may still work.
                problem = error
            else:
                if problem:
                    logging.getLogger("netdsl.importer").debug(
                        "fell back to the plain form", exc_info=problem
                    )
                return Imported(network, [*notes, *extern_notes(trace)])
    reason = f"it needs other sizes: {problem.reason}" if isinstance(problem, Restart) else problem
    hint = "a module that keeps state between calls, or draws from numpy or `random`, cannot be imported"
    advice = [hint] if isinstance(problem, verifying.Differs) else []
    raise refusal(
        module, f"no program was found that computes what this module does: {reason}", None, *advice
    ) from problem


@contextmanager
def _own_random_numbers() -> Iterator[None]:
    with torch.random.fork_rng(devices=[]), ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        torch.default_generator.manual_seed(0)
        yield


def _twin(module: nn.Module, example: Example) -> tuple[nn.Module, Example, torch.dtype | None]:
    """A copy to work on, and its example. Half precision becomes float32, which the comparison needs."""
    forget_sources()
    half = next(
        (x.dtype for x in (*module.parameters(), *example.tensors.values()) if x.dtype in _HALVES), None
    )
    if any(nn.parameter.is_lazy(tensor) for tensor in (*module.parameters(), *module.buffers())):
        raise refusal(module, "the module's lazy layers have no shapes yet", None, "call it once first")

    def widened(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype in _HALVES:
            return tensor.float()
        # A batch norm counts even in a capture.
        return tensor if tensor.ndim else tensor.clone()

    try:
        twin = copied(module, widened)
    except Exception as error:  # Its attributes may be of any kind.
        raise refusal(module, f"the module cannot be copied, which keeps yours unchanged: {error}") from error
    fill_unsaved_buffers(twin)
    tensors = {
        name: alike(torch.ones((), dtype=x.dtype), x.shape) if x.is_meta else x
        for name, x in example.tensors.items()
    }
    return twin, example._replace(tensors={name: widened(x) for name, x in tensors.items()}), half


def _translated(trace: Trace, *, is_plain: bool = False) -> Trace:
    if not is_plain:
        before = saved_buffers(trace)
        recognise(trace)
        trace.notes += notes_on_replaced(before - saved_buffers(trace))
    spell_constants(trace)
    return with_batch(trace)


def _captured(
    module: nn.Module,
    example: Example,
    shapes: Shapes | None,
    report: Callable[[str], None],
    *,
    is_plain: bool = False,
) -> Capture:
    """With `is_plain`, every test of a size stays a requirement."""
    training, evaluating = in_mode(module, training=True), in_mode(module, training=False)
    # A module in training mode may have parts that its owner keeps in eval mode.
    for own, part in zip(module.modules(), training.modules(), strict=True):
        part.training &= own.training or not module.training
    frozen = frozenset(path for path, part in training.named_modules() if not part.training)
    externs: dict[str, ExternBlock] = {}
    start = Plan(
        shapes or example.free_shapes(), Runner(), shapes is not None, frozen=frozen, externs=externs
    )
    may_be_extern = True
    while True:
        report("capturing")
        try:
            found = _free_capture(evaluating, example, start, is_plain=is_plain)
            if not found.trace.outputs:
                raise refusal(module, "the module gives no tensor")
            return _with_training(training, found, may_be_extern=may_be_extern)
        except Unsupported as problem:
            if isinstance(problem, CannotBeExtern) and problem.reason.startswith(_IN_TRAINING):
                # A larger block would cost more than the training path is worth, so a note must do.
                del externs[problem.call.path]
                may_be_extern = False
                continue
            calls = problem.call.lineage[: -1 if isinstance(problem, CannotBeExtern) else None]
            if not calls or calls[-1].path in externs:
                advice = "in a submodule that takes and gives only tensors, it can be an `extern` block"
                raise refusal(
                    module, f"this cannot be translated: {problem.reason}", problem.span, advice
                ) from None
            externs[calls[-1].path] = ExternBlock(calls[-1].path, problem.reason, problem.span)
        except ModuleFailed as failure:
            if (plan := narrower_plan(evaluating, example, failure)) is None:
                raise crash_report(evaluating, example, failure, shapes) from failure.__cause__
            start = plan._replace(has_own_names=True)
        except StaysFrozen as norm:
            start = start._replace(frozen=start.frozen | set(norm.args))


def _free_capture(module: nn.Module, example: Example, start: Plan, *, is_plain: bool) -> Capture:
    """A batch of 1 looks like an axis that stretches, so such an example is first tried with two."""
    if not start.has_own_names and (doubled := example.doubled()):
        with suppress(ModuleFailed):
            with_two = _free_capture(
                module, doubled, start._replace(shapes=doubled.free_shapes()), is_plain=is_plain
            )
            if example.fits(with_two.plan.shapes, with_two.trace.requirements):
                return with_two
    found: Capture | None = None
    with suppress(Unsupported):
        found = settle(module, example, start)
    if found is None or found.data_tests:
        with suppress(ModuleFailed, Unsupported):
            compiling = settle(module, example, start._replace(is_compiling=True))
            if found is None or len(compiling.data_tests) < len(found.data_tests):
                found, start = compiling, start._replace(is_compiling=True)
    found = found or settle(module, example, start)
    if not is_plain:
        found = branches.without_needless_tests(module, start, found)
    found.trace.notes += branches.check_data_tests(module, found)
    return found


def _with_training(module: nn.Module, evaluating: Capture, *, may_be_extern: bool) -> Capture:
    """The capture in training mode, if it differs only by layers that follow the mode by themselves."""
    call: ModuleCall | None = None
    span: Span | None
    try:
        found = settle(module, evaluating.example, evaluating.plan)
        if found.plan.shapes != evaluating.plan.shapes:
            raise found.plan.restarts[-1]
        branches.check_data_tests(module, found)
    except Unsupported as problem:
        reason, call, span = problem.reason, problem.call, problem.span
    except Restart as restart:
        reason, span = "it takes fewer sizes", restart.place.span if restart.place else None
    except ModuleFailed as failure:
        reason, span = f"it raises {failure.__cause__!r}", failure.crash.span if failure.crash else None
    else:
        if (node := first_difference(found.trace, evaluating.trace)) is None:
            with suppress(Restart):
                branches.held_to(found, [evaluating])
                found.trace.notes = list(dict.fromkeys([*evaluating.trace.notes, *found.trace.notes]))
                return found._replace(plan=evaluating.plan)
            node = found.trace.nodes()[-1]
        reason, span = "it computes something else", node.span
        call = node.call if len(found.trace.outputs) == len(evaluating.trace.outputs) else None
    if (
        may_be_extern
        and call
        and span
        and _is_small(call, module)
        and call.path not in evaluating.plan.externs
    ):
        raise Unsupported(f"{_IN_TRAINING} {reason}", call, span)
    evaluating.trace.notes.append(
        Note(f"This is the module's path in eval mode. In training mode {reason}.", span)
    )
    return evaluating


def _is_small(call: ModuleCall, module: nn.Module) -> bool:
    own, whole = (sum(weight.numel() for weight in each.parameters()) for each in (call.module, module))
    takes_only_tensors = (
        call.module.forward.__code__.co_argcount <= len(call.arguments) + 1 or len(call.arguments) == 1
    )
    return bool(call.path) and own <= _SMALL_SHARE * whole and takes_only_tensors
