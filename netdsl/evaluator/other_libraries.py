"""What torch and Keras call things, for the errors of people who come from there."""

import builtins
import math
import re
from collections.abc import Iterable

from netdsl.diagnostics.diagnostic import Edit, Fix
from netdsl.diagnostics.source import Span
from netdsl.diagnostics.wording import nearest, respelling
from netdsl.syntax import tree

# By the name in lower case, without underscores and without a trailing "1d", "2d" or "3d".
_OPERATORS = {
    "dense": "linear",
    "lazylinear": "linear",
    "fc": "linear",
    "convolution": "conv",
    "convtranspose": "deconv",
    "conv2dtranspose": "deconv",
    "conv1dtranspose": "deconv1d",
    "maxpooling": "max_pool",
    "averagepooling": "avg_pool",
    "globalaveragepooling": "global_avg_pool",
    "batchnormalization": "batch_norm",
    "layernormalization": "layer_norm",
    "groupnormalization": "group_norm",
    "multiheadattention": "attention",
    "selfattention": "attention",
    "transformerencoderlayer": "transformer_block",
    "upsampling": "upsample",
    "cat": "concat",
    "concatenate": "concat",
    "multiply": "mul",
    "subtract": "sub",
    "view": "reshape",
    "spatialdropout": "dropout",
    "swish": "silu",
    "mlp": "feed_forward",
    "zeropadding": "pad",
    "simplernn": "rnn",
    "crossentropyloss": "cross_entropy",
    "bcewithlogitsloss": "binary_cross_entropy_with_logits",
    "bceloss": "binary_cross_entropy",
    "kldivloss": "kl_div",
}
# torch's classes that start with the input's width, which is never written here.
_WIDTH_FIRST = (
    r"Linear|Conv(Transpose)?\dd|(Batch|Instance)Norm\dd|(Layer|RMS)Norm|MultiheadAttention|LSTM|GRU|RNN"
)
# Functions of torch that look like a slip for one of ours, and compute something else.
_LOOKALIKES = (
    r"glu|rrelu|(soft|nan|cum)(max|min|mean|sum|prod)|expit|logit|[hv]stack"
    r"|hardtanh|median|randint(_like)?|a(sin|cos|tan)h|sinc|erf(c|inv)|i?fft[2n]?|msort|fold|sgn"
)
_CONSTANTS = {"true": "True", "false": "False", "none": "None", "null": "None"}
_OTHER_FORMS = {
    **dict.fromkeys(("rfft2", "rfftn"), "write `rfft(x, dim=(-2, -1))`"),
    **dict.fromkeys(("irfft2", "irfftn"), "write `irfft(real, imag, (H, W), dim=(-2, -1))`"),
}
MODULES = ("nn", "torch", "F", "keras", "layers", "tf")


def operator_for(written: str, known: Iterable[str]) -> str | None:
    """Our name for what torch or Keras calls `written`, or for our own name in another case."""
    by_letters = {name.replace("_", "").lower(): name for name in known}
    letters = written.replace("_", "").lower()
    stem, axes = re.sub(r"[123]d$", "", letters), "".join(re.findall(r"[13]d$", letters))
    family = _OPERATORS.get(stem, stem).replace("_", "")
    return by_letters.get(family + axes) or by_letters.get(family)


def operator_respelling(call: tree.Call, written: str, known: list[str]) -> Fix | None:
    """The fix for a call of `written`, which is the last part of a name such as `nn.Conv2d`."""
    match = operator_for(written, known)
    if match is None:
        if written in _OTHER_FORMS:
            return Fix(_OTHER_FORMS[written])
        match = _misspelt(written, known)
        return Fix(f"did you mean `{match}`?", (Edit(call.callee.span, match),)) if match else None
    edits, advice = [Edit(call.callee.span, match)], f"here it is called `{match}`"
    if re.fullmatch(_WIDTH_FIRST, written) and len(call.arguments) >= (1 if "Norm" in written else 2):
        first, *rest = [item.span for item in (*call.arguments, *call.keywords)]
        edits.append(Edit(first._replace(end=rest[0].start if rest else first.end), ""))
        advice += ", and the input's width is inferred"
    elif re.fullmatch(r"(Spatial)?Dropout\d[dD]|dropout\dd", written):
        last = [call.callee, *call.arguments, *call.keywords][-1]
        end, comma = (call.span.end - 1, "") if last is call.callee else (last.span.end, ", ")
        edits.append(Edit(call.span._replace(start=end, end=end), f"{comma}channels=True"))
        advice += ", and takes `channels=True`"
    return Fix(advice, tuple(edits))


def _misspelt(written: str, known: list[str]) -> str | None:
    """The name that `written` is a slip or a short form of. A function that exists elsewhere is neither."""
    from difflib import SequenceMatcher

    if re.fullmatch(_LOOKALIKES, written) or hasattr(builtins, written) or hasattr(math, written):
        return None
    longer = [name for name in known if len(written) > 3 and name.startswith(written)]
    if (match := nearest(written, longer) or nearest(written, known)) is None:
        return None
    word, name = (text.lower().replace("_", "")[:100] for text in (written, match))
    changes = SequenceMatcher(None, word, name).get_opcodes()
    edits = sum(max(b - a, d - c) for kind, a, b, c, d in changes if kind != "equal")
    is_slip = edits <= (1 if len(word) < 8 else 2) or sorted(word) == sorted(name)
    return match if is_slip or name.startswith(word) else None


def name_respelling(span: Span, known: Iterable[str]) -> Fix | None:
    if constant := _CONSTANTS.get(span.text):
        return Fix(f"write `{constant}`", (Edit(span, constant),))
    return respelling(span, known)
