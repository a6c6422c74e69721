"""Losses. A target has exactly the shape that its loss needs: it never broadcasts."""

from collections.abc import Iterator

from netdsl.operators.arguments import KEYWORD_ONLY, REQUIRED, Choice, Flag, Float, Int
from netdsl.operators.axes import example_axes, example_of, reduce_axes
from netdsl.operators.declaration import Memory, Record
from netdsl.operators.lowering import Lowering, Port, call, method, unless
from netdsl.operators.meanings import Mistake, Need
from netdsl.operators.pattern import DTYPE_CLASSES, FLOATS
from netdsl.operators.positions import Labels
from netdsl.operators.record import Args
from netdsl.operators.rules import Advice, Rules
from netdsl.shapes.dims import Dim, Shape, product, show_shape

from ._base import BuiltIn
from ._dtypes import require_one_dtype

_REDUCTIONS = ("mean", "sum", "none")
_REDUCTION_HELP = 'How the losses become a scalar. "none" keeps them apart.'


class LossArgs(Args):
    _ = KEYWORD_ONLY
    reduction = Choice.field("mean", _REDUCTION_HELP, _REDUCTIONS)
    target: Port


def reduce_losses(a: LossArgs, losses: Shape) -> None:
    """Gives the layer its result, from the shape of the separate losses."""
    a.out = losses if a.reduction == "none" else ()
    if a.reduction != "none":
        reduce_axes(a, a.x if a.x.has_batch else a.target, range(a.target.rank))


def match_target(rules: Rules, x: Port, target: Port, wanted: Shape, why: str) -> None:
    """Requires the target to have exactly this shape."""
    if target.rank != len(wanted):
        rules.offer_rank(x, x.rank + target.rank - len(wanted))
        rules.offer_rank(target, len(wanted))
        longer = target if target.rank > len(wanted) else x
        advice = None
        if abs(target.rank - len(wanted)) == 1 and 1 in example_of(longer):
            layer = f"squeeze({longer.shape.index(1, example_axes(longer).start)})"
            advice = Advice(f"remove the axis of size 1 with `{layer}`", insert=layer, slot=longer.slot)
        message = f"`target` must be {show_shape(wanted)}, not {show_shape(target.shape)}: {why}"
        rules.refuse(message, advice=advice)
    for axis, (size, found) in enumerate(zip(wanted, target.shape, strict=True)):
        rules.equal(size, found, f"axis {axis} of `target` must be {{0}}, not {{1}}: {why}")


def class_axis(rules: Rules, x: Port) -> int:
    """The feature axis, or the last if that is unknown. The rows of a matrix are always the examples."""
    if not example_axes(x):
        rules.offer_rank(x, 2)
        advice = "for one score of yes or no, use `binary_cross_entropy_with_logits`"
        rules.refuse(f"{show_shape(x.shape)} has no axis for the classes", advice=advice)
    return x.features if x.features and x.rank > 2 else x.rank - 1


def need_distribution(port: Port, axis: int, *, log: bool, is_checked: bool = True) -> Need:
    """`is_checked` is False for a loss that takes a distribution along any axis."""
    layer = f"{'log_softmax' if log else 'softmax'}({'' if axis == port.rank - 1 else axis})"
    advice = Advice(f"apply `{layer}` first", insert=layer, slot=port.slot)
    return Need(port, "log-probabilities" if log else "probabilities", axis if is_checked else None, advice)


def constant(weight: Port | None) -> object:
    """torch refuses weights that need a gradient."""
    return unless(weight and method(weight, "detach"), None)


def as_int64(ids: Port) -> Lowering:
    """Also for ids that are declared int64, as a model takes int32 for those. Otherwise it copies nothing."""
    return method(ids, "long")


class ClassArgs(LossArgs):
    _ = KEYWORD_ONLY
    ignore_index = Int.field(-100, "A label that adds nothing to the loss.", low=-(2**31), sample=(1,))
    weight: Port | None
    axis: int


class CrossEntropyArgs(ClassArgs):
    _ = KEYWORD_ONLY
    label_smoothing = Float.field(
        0.0, "The share of each label that is spread over all classes.", low=0, high=1, sample=(0.1,)
    )


class ClassLoss(BuiltIn[Record]):
    """A loss over scores for each class, and a label for each position."""

    def solve_labels(self, a: ClassArgs, rules: Rules) -> None:
        x, axis = a.x, class_axis(rules, a.x)
        positions = x.shape[:axis] + x.shape[axis + 1 :]
        why = f"the classes of {show_shape(x.shape)} are on axis {axis}"
        if x.features is None and x.rank > 2:
            why += ", unless `feature_axis` names another"
        match_target(rules, x, a.target, x.shape if a.target.dtype in FLOATS else positions, why)
        rules.index_within(a.target, x.shape[axis], but=a.ignore_index)
        if a.weight:
            rules.equal(x.shape[axis], a.weight.shape[0], "there are {0} classes, but `weight` has {1}")
        a.axis, a.mixes, a.features = axis, (axis,), None
        reduce_losses(a, positions)

    def lower(self, function: str, a: ClassArgs, **keywords: object) -> Lowering:
        """torch wants the classes on axis 1. If they are last, merging the positions is the fastest way."""
        is_soft = a.target.dtype in FLOATS
        x: Port | Lowering = a.x
        target = a.target if is_soft else as_int64(a.target)
        is_merged = a.axis > 1 and a.axis == a.x.rank - 1
        if is_merged:
            x, target = method(x, "flatten", 0, -2), method(target, "flatten", *((0, -2) if is_soft else ()))
        elif a.axis > 1:
            x = method(x, "movedim", a.axis, 1)
            target = method(target, "movedim", a.axis, 1) if is_soft else target
        if function == "F.nll_loss" and a.x.rank > 2 and not is_merged:
            x = method(x, "contiguous")  # Its backward pass fails on any other layout.
        loss = call(
            function,
            x,
            target,
            weight=constant(a.weight),
            ignore_index=unless(a.ignore_index, -100),
            reduction=unless(a.reduction, "mean"),
            **keywords,
        )
        return method(loss, "reshape", *a.out) if is_merged and a.out else loss

    def mistakes(self, a: ClassArgs) -> Iterator[Mistake]:
        if a.x.shape[a.axis] == 1:
            message = f"{show_shape(a.x.shape)} has one class, so `{self.name}` has nothing to tell apart"
            advice = "give it two classes, or use `binary_cross_entropy_with_logits` on the one score"
            yield Mistake("W_SINGLE", message, advice)

    def reads(self, a: Record) -> Labels | None:
        assert isinstance(a, ClassArgs)
        if a.target.dtype in FLOATS or a.axis != a.x.rank - 1 or not (a.x.has_batch and self.is_built_in):
            return None
        loss = Labels(a.target.slot, a.ignore_index, a.reduction, a.weight and a.weight.slot, False)
        if isinstance(a, CrossEntropyArgs):
            return loss._replace(takes_logits=True, label_smoothing=a.label_smoothing)
        return loss

    def causal(self, a: ClassArgs, time: Dim) -> bool:
        """`mixes` cannot say this, as the labels lack the axis of the classes."""
        return a.x.shape[a.axis] != time


class CrossEntropy(ClassLoss[CrossEntropyArgs]):
    """The loss of a classifier, from its logits.

    Each position's loss is `-log_softmax(x)[target]`. The classes are on the feature axis, or on the last if
    that is unknown, and `target` has the other axes: `[B, T]` for `[B, T, V]`, and `[B, H, W]` for
    `[B, C, H, W]`. A float `target` has the shape of `x`, and holds a probability for each class.

    `weight` scales each class's losses, and gets no gradient. The mean is over the labels that are not
    ignored, by their weights. As in torch, it is NaN if there are none.
    """

    identity = "cross_entropy@1"
    ports = "x[*], target[*]:any, weight?[C] -> out[*]"
    examples = (
        "input x: [B, T, 5]\ninput labels: int64[B, T]\ncross_entropy(linear(x, 7), labels)",
        "input x: [B, 3, H, W]\ninput labels: int64[B, H, W]\ncross_entropy(conv(x, 7, 1), labels)",
        "input x: [B, 5]\ninput shares: [B, 7]\ncross_entropy(linear(x), shares)",
    )

    def solve(self, a: CrossEntropyArgs, rules: Rules) -> None:
        target = a.target
        if target.dtype in FLOATS and target.rank >= a.x.rank:
            require_one_dtype(rules, (a.x, target))
            if a.ignore_index != -100:
                message = "`ignore_index` needs labels, but `target` holds probabilities"
                rules.refuse(message, code="E_ARGUMENT", argument="ignore_index")
        elif target.dtype not in DTYPE_CLASSES["index"]:
            layer = 'cast("int64")'
            advice = Advice(
                f"declare them as int64, or convert them with `{layer}`", None, layer, target.slot
            )
            message = f"class labels are int64 or int32, not {target.dtype}"
            rules.refuse(message, code="E_DTYPE", advice=advice)
        self.solve_labels(a, rules)

    def needs(self, a: CrossEntropyArgs) -> Iterator[Need]:
        yield Need(a.x, "logits", a.axis)
        if a.target.dtype in FLOATS:
            yield need_distribution(a.target, a.axis, log=False)

    def memory(self, a: CrossEntropyArgs) -> Memory:
        size = product(a.x.shape)
        if a.target.dtype in FLOATS:
            return Memory("nothing", saved=2 * size, scratch=2 * size, backward=size)
        labels = 8 * product(a.target.shape)
        return Memory("nothing", saved=size, scratch=size, saved_bytes=labels, backward=2 * size)

    def torch(self, a: CrossEntropyArgs) -> Lowering:
        return self.lower("F.cross_entropy", a, label_smoothing=unless(a.label_smoothing, 0.0))


class NLLLoss(ClassLoss[ClassArgs]):
    """The loss of a classifier, from its log-probabilities.

    Each position's loss is `-x[target]`. After `log_softmax` it is `cross_entropy`, whose rules for axes,
    `weight` and the mean it shares.
    """

    identity = "nll_loss@1"
    ports = "x[*], target[*]:index, weight?[C] -> out[*]"
    examples = ("input x: [B, T, 5]\ninput labels: int64[B, T]\nnll_loss(log_softmax(linear(x, 7)), labels)",)

    def solve(self, a: ClassArgs, rules: Rules) -> None:
        self.solve_labels(a, rules)

    def needs(self, a: ClassArgs) -> Iterator[Need]:
        yield need_distribution(a.x, a.axis, log=True)

    def torch(self, a: ClassArgs) -> Lowering:
        return self.lower("F.nll_loss", a)


class ElementwiseLoss(BuiltIn[Record]):
    """A loss for each element of `x`, against the same element of `target`."""

    ports = "x[*], target[*] -> out[*]"
    mixes = ()
    function: str

    def solve(self, a: Record, rules: Rules) -> None:
        assert isinstance(a, LossArgs)
        match_target(rules, a.x, a.target, a.x.shape, "a target never broadcasts")
        reduce_losses(a, a.x.shape)

    def memory(self, a: Record) -> Memory:
        return Memory(scratch=0 if a.out else product(a.x.shape))

    def torch(self, a: Record) -> Lowering:
        assert isinstance(a, LossArgs)
        keywords = {name: unless(vars(a)[name], default) for name, default in self.defaults.items()}
        return call(self.function, a.x, a.target, **keywords)


class MSELoss(ElementwiseLoss[LossArgs]):
    """The squared error.

    Each element's loss is `(x - target) ** 2`. The two have one shape.
    """

    identity = "mse_loss@1"
    function = "F.mse_loss"
    examples = ("input x: [B, 5]\ninput y: [B, 3]\nmse_loss(linear(x), y)",)


class L1Loss(ElementwiseLoss[LossArgs]):
    """The absolute error.

    Each element's loss is `abs(x - target)`. The two have one shape.
    """

    identity = "l1_loss@1"
    function = "F.l1_loss"
    examples = ("input x: [B, 5]\ninput y: [B, 3]\nl1_loss(linear(x), y)",)

    def memory(self, a: LossArgs) -> Memory:
        size = product(a.x.shape)
        return Memory("nothing", saved=size, scratch=2 * size)


class SmoothL1Args(LossArgs):
    _ = KEYWORD_ONLY
    beta = Float.field(
        1.0, "The error at which the loss turns from squared to absolute.", low=0, sample=(0.5,)
    )


class SmoothL1Loss(ElementwiseLoss[SmoothL1Args]):
    """The absolute error, rounded off near 0.

    With `d = abs(x - target)`, each element's loss is `d ** 2 / (2 * beta)` below `beta`, and `d - beta / 2`
    from there. The two have one shape.
    """

    identity = "smooth_l1_loss@1"
    function = "F.smooth_l1_loss"
    examples = ("input x: [B, 5]\ninput y: [B, 3]\nsmooth_l1_loss(linear(x), y)",)


class HuberArgs(LossArgs):
    _ = KEYWORD_ONLY
    delta = Float.field(
        1.0, "The error at which the loss turns from squared to absolute.", above=0, sample=(0.5,)
    )


class HuberLoss(ElementwiseLoss[HuberArgs]):
    """The squared error, which grows only linearly for large errors.

    Each element's loss is `delta` times that of `smooth_l1_loss` with `beta=delta`. The two have one shape.
    """

    identity = "huber_loss@1"
    function = "F.huber_loss"
    examples = ("input x: [B, 5]\ninput y: [B, 3]\nhuber_loss(linear(x), y)",)


class BinaryArgs(LossArgs):
    weight: Port | None
    pos_weight: Port | None = None


def _need_probabilities(port: Port) -> Need:
    return Need(
        port, "probabilities", advice=Advice("apply `sigmoid()` first", insert="sigmoid()", slot=port.slot)
    )


class BinaryCrossEntropy(ElementwiseLoss[BinaryArgs]):
    """The loss of independent choices of yes or no, from their logits.

    With `p = sigmoid(x)`, each element's loss is
    `-weight * (pos_weight * target * log(p) + (1 - target) * log(1 - p))`. `target` has the shape of `x`, and
    lies from 0 to 1. The two weights broadcast to that shape, and get no gradient.
    """

    identity = "binary_cross_entropy_with_logits@1"
    ports = "x[*], target[*], weight?[*], pos_weight?[*] -> out[*]"
    examples = ("input x: [B, 5]\ninput y: [B, 3]\nbinary_cross_entropy_with_logits(linear(x), y)",)

    def solve(self, a: BinaryArgs, rules: Rules) -> None:
        super().solve(a, rules)
        for name, weight in (("weight", a.weight), ("pos_weight", a.pos_weight)):
            if weight is None:
                continue
            if weight.has_batch or weight.rank > a.x.rank:
                rules.rank(weight, a.x.rank)
            for axis in range(-weight.rank, 0):
                if weight.shape[axis] != 1:
                    message = f"`{name}` has size {{0}} on axis {axis}, but `x` has {{1}}"
                    rules.equal(weight.shape[axis], a.x.shape[axis], message)

    def needs(self, a: BinaryArgs) -> Iterator[Need]:
        yield Need(a.x, "logits")
        yield _need_probabilities(a.target)

    def torch(self, a: BinaryArgs) -> Lowering:
        return call(
            "F.binary_cross_entropy_with_logits",
            a.x,
            a.target,
            weight=constant(a.weight),
            reduction=unless(a.reduction, "mean"),
            pos_weight=constant(a.pos_weight),
        )


class BinaryCrossEntropyOfProbabilities(BinaryCrossEntropy):
    """The loss of independent choices of yes or no, from their probabilities.

    Each element's loss is `-weight * (target * log(x) + (1 - target) * log(1 - x))`. torch refuses values
    outside 0 to 1. After a sigmoid, `binary_cross_entropy_with_logits` in place of both is more exact.
    """

    identity = "binary_cross_entropy@1"
    ports = "x[*], target[*], weight?[*] -> out[*]"
    examples = ("input x: [B, 5]\ninput y: [B, 3]\nbinary_cross_entropy(sigmoid(linear(x)), sigmoid(y))",)

    def needs(self, a: BinaryArgs) -> Iterator[Need]:
        return map(_need_probabilities, (a.x, a.target))

    def torch(self, a: BinaryArgs) -> Lowering:
        function = "impl/losses.py:binary_cross_entropy"
        return call(function, a.x, a.target, weight=constant(a.weight), reduction=a.reduction)


class KLArgs(LossArgs):
    _ = KEYWORD_ONLY
    reduction = Choice.field("mean", _REDUCTION_HELP, (*_REDUCTIONS, "batchmean"))
    log_target = Flag.field(False, "`target` holds log-probabilities too.")


class KLDiv(ElementwiseLoss[KLArgs]):
    """The Kullback-Leibler divergence, from log-probabilities and the target's probabilities.

    Each element's loss is `target * (log(target) - x)`. The two have one shape. As in torch, `"mean"` is over
    all the elements. `"batchmean"` is the mean divergence of an example: the sum, over the size of axis 0.
    """

    identity = "kl_div@1"
    examples = (
        "input x: [B, 5]\ninput teacher: [B, 3]\n"
        'kl_div(log_softmax(linear(x)), softmax(teacher), reduction="batchmean")',
    )

    def needs(self, a: KLArgs) -> Iterator[Need]:
        axis = a.x.features or a.x.rank - 1
        yield need_distribution(a.x, axis, log=True, is_checked=False)
        yield need_distribution(a.target, axis, log=a.log_target, is_checked=False)

    def memory(self, a: KLArgs) -> Memory:
        size = product(a.x.shape)
        return Memory("nothing", saved=size, scratch=(2 if a.out else 3) * size)

    def torch(self, a: KLArgs) -> Lowering:
        # torch prints a warning for its own "mean".
        reduction = "none" if a.reduction == "mean" else a.reduction
        loss = call("F.kl_div", a.x, a.target, reduction=reduction, log_target=unless(a.log_target, False))
        return method(loss, "mean") if a.reduction == "mean" else loss


class CTCArgs(LossArgs):
    blank = Int.field(0, "The class that stands for no label.", low=0, sample=(1,))
    _ = KEYWORD_ONLY
    zero_infinity = Flag.field(False, "An example whose input is too short for its labels adds 0.")
    input_lengths: Port
    target_lengths: Port
    S: Dim
    axis: int


class CTCLoss(BuiltIn[CTCArgs]):
    """Connectionist temporal classification: the loss of labels that are not aligned with the steps.

    `x` holds log-probabilities. Unlike torch's it has the batch first: `[B, T, C]`, or `[B, C, T]` if the
    features are on axis 1. Each example uses its first `input_lengths` steps and `target_lengths` labels.
    `"mean"` divides each example's loss by the number of its labels. 16-bit inputs are computed in float32.
    """

    identity = "ctc_loss@1"
    ports = "x[B, T, C], target[B, S]:index, input_lengths[B]:index, target_lengths[B]:index -> out[*]"
    examples = (
        "input x: [B, T, 5]\ninput labels: int64[B, S]\ninput steps: int64[B]\ninput counts: int64[B]\n"
        "ctc_loss(log_softmax(linear(x, 7)), labels, steps, counts)",
    )

    def solve(self, a: CTCArgs, rules: Rules) -> None:
        a.axis, a.mixes = class_axis(rules, a.x), (-1,)
        rules.at_least(a.x.shape[a.axis], a.blank + 1, f"there are {{0}} classes, so none is blank={a.blank}")
        reduce_losses(a, (a.B,))

    def needs(self, a: CTCArgs) -> Iterator[Need]:
        yield need_distribution(a.x, a.axis, log=True)

    def memory(self, a: CTCArgs) -> Memory:
        alignments = a.B * a.x.shape[3 - a.axis] * (2 * a.S + 1)
        return Memory(saved=alignments, scratch=alignments)

    def causal(self, a: CTCArgs, time: Dim) -> bool:
        return False

    def torch(self, a: CTCArgs) -> Lowering:
        steps_first = method(a.x, "permute", 3 - a.axis, 0, a.axis)
        return call(
            "impl/losses.py:ctc_loss",
            steps_first,
            as_int64(a.target),
            a.input_lengths,
            a.target_lengths,
            blank=a.blank,
            reduction=a.reduction,
            zero_infinity=a.zero_infinity,
        )


class BalancingArgs(Args):
    top_k = Int.field(REQUIRED, "Experts that each token runs, as in the `moe` layers.", sample=(1,))
    logits: tuple[Port, ...]
    mask: Port | None
    E: Dim


class BalancingLoss(BuiltIn[BalancingArgs]):
    """The Switch Transformer's loss for spreading tokens evenly over the experts, as Mixtral has it.

    It takes the logits of `moe(..., return_logits=True)`, from one layer or a list of them. Over the tokens
    of all those layers, it is `experts * sum(share * chance)`: `share` is the fraction of the tokens that
    chose an expert, and `chance` its mean softmax probability. An even load gives `top_k`. Tokens where
    `mask` is False do not count.

    Parameters: none.
    """

    identity = "balancing_loss@1"
    ports = "*logits[B, ..., E], mask?[B, ...]:bool -> out[]"
    examples = (
        "input: [B, T, 7]\noutput y\noutput loss\ny, logits = moe(5, 11, return_logits=True)\n"
        "loss = balancing_loss(logits, 2)",
        "input a: [B, T, 5]\ninput b: [B, T, 5]\ninput keep: bool[B, T]\n"
        "balancing_loss([a, b], 2, mask=keep)",
    )

    def solve(self, a: BalancingArgs, rules: Rules) -> None:
        rules.at_least(a.E, a.top_k, "a token cannot choose {1} of {0} experts", "top_k")
        reduce_axes(a, a.logits[0], range(a.logits[0].rank))

    def memory(self, a: BalancingArgs) -> Memory:
        size = len(a.logits) * product(a.logits[0].shape)
        return Memory("nothing", saved=size, scratch=4 * size)

    def torch(self, a: BalancingArgs) -> Lowering:
        return call("impl/experts.py:balancing_loss", list(a.logits), a.top_k, mask=a.mask)
