"""Captures a module again and again, until one trace serves both modes with the smallest extern blocks."""

from collections.abc import Callable
from contextlib import suppress

from torch import nn

from netdsl.importer import branches
from netdsl.importer.capture import Capture, ModuleFailed, Plan, settle
from netdsl.importer.copies import in_mode
from netdsl.importer.example import Example, Shapes
from netdsl.importer.externs import CannotBeExtern
from netdsl.importer.failures import crash_report, narrower_plan, refusal
from netdsl.importer.recording import Unsupported
from netdsl.importer.running import Runner
from netdsl.importer.sizes import Restart
from netdsl.importer.trace import IN_TRAINING, NOWHERE, ExternBlock, Note, StaysFrozen, StaysUncounted
from netdsl.importer.training import serve_both_modes

_EVAL_PATH = "This is the module's path in eval mode."


class _TestsMatter(Exception):
    """A test of a size that changes nothing in eval mode does so in training."""


def captured(
    module: nn.Module,
    example: Example,
    shapes: Shapes | None,
    report: Callable[[str], None],
    *,
    is_plain: bool,
    eval_only: bool,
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
    #: Why the path of training mode is left out, if it is.
    omission = Note(f"{_EVAL_PATH} Its path in training mode was not looked at.") if eval_only else None
    while True:
        report("capturing")
        try:
            found = _free_capture(evaluating, example, start, is_plain=is_plain)
            if not found.trace.outputs:
                raise refusal(module, "the module gives no tensor")
            if omission is None:
                return _with_training(training, evaluating, found)
            found.trace.notes.append(omission)
            return found
        except Unsupported as problem:
            if _add_extern(externs, problem):
                continue
            is_by_training = problem.reason.startswith(IN_TRAINING)
            if not is_by_training or module.training:
                advice = ["in a submodule that takes and gives only tensors, it can be an `extern` block"]
                if is_by_training:
                    advice.insert(0, "to import the path of eval mode, pass `eval_only=True` or --eval-only")
                message = f"this cannot be translated: {problem.reason}"
                raise refusal(module, message, problem.span, *advice) from None
            omission = Note(f"{_EVAL_PATH} {problem.reason[0].upper()}{problem.reason[1:]}.", problem.span)
            for path in [path for path, block in externs.items() if block.reason.startswith(IN_TRAINING)]:
                del externs[path]
        except ModuleFailed as failure:
            if (plan := narrower_plan(evaluating, example, failure)) is None:
                raise crash_report(evaluating, example, failure, shapes) from failure.__cause__
            start = plan._replace(has_own_names=True)
        except _TestsMatter:
            is_plain = True
        except StaysFrozen as norm:
            start = start._replace(frozen=start.frozen | set(norm.args))
        except StaysUncounted as norm:
            start = start._replace(uncounted=start.uncounted | set(norm.args))


def _add_extern(externs: dict[str, ExternBlock], problem: Unsupported) -> bool:
    """Makes a block of the innermost module around the problem that is not one yet, if there is any."""
    calls = problem.call.lineage
    if isinstance(problem, CannotBeExtern):
        # Another caller may pass it only tensors, so it stays a block.
        calls.pop()
    while calls and (inner := externs.get(calls[-1].path)):
        problem.reason, problem.span = inner.reason, inner.span
        calls.pop()
    if calls:
        externs[calls[-1].path] = ExternBlock(calls[-1].path, problem.reason, problem.span)
    return bool(calls)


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


def _with_training(training: nn.Module, evaluating: nn.Module, in_eval: Capture) -> Capture:
    """The capture that serves both modes. `in_eval` is that of the module in eval mode."""
    notes, plan = in_eval.trace.notes, in_eval.plan
    while True:
        try:
            found = settle(training, in_eval.example, plan)
            if found.plan.shapes == in_eval.plan.shapes:
                if not branches.are_needless_too(training, found):
                    raise _TestsMatter
                notes += [*found.trace.notes, *branches.check_data_tests(training, found)]
                branches.held_to(found, [in_eval])
                found.trace.notes = list(dict.fromkeys(notes))
                serve_both_modes(found.trace, in_eval.trace)
                return found
            plan = found.plan
        except Unsupported as problem:
            if not isinstance(problem, CannotBeExtern):
                problem.reason = f"{IN_TRAINING}{problem.reason}"
            raise
        except Restart as restart:
            plan = plan.after(restart)
        except ModuleFailed as failure:
            if (narrower := narrower_plan(training, in_eval.example, failure)) is None:
                text = f"{_EVAL_PATH} In training mode it raises {failure.__cause__!r}."
                notes.append(Note(text, failure.crash.span if failure.crash else NOWHERE))
                return in_eval
            plan = narrower
        # Training mode takes fewer sizes.
        in_eval = settle(evaluating, in_eval.example, plan)
        in_eval.trace.notes, plan = notes, in_eval.plan
