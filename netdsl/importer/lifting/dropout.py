"""Rules for dropout."""

from netdsl.importer.lifting.table import lifts
from netdsl.importer.trace import Trace, Untranslatable, Value


def rate_in_training(t: Trace, rate: float, is_on: bool) -> float:
    """Ours follows the model's mode."""
    if rate and is_on and not t.module.training:
        raise Untranslatable(
            "its dropout stays on in eval mode; pass `training=self.training` if that is not meant"
        )
    return float(rate) if is_on or not t.module.training else 0.0


@lifts("dropout")
def dropout(t: Trace, x: Value, p: float, train: bool) -> Value:
    return x.then("dropout", rate) if (rate := rate_in_training(t, p, train)) else x


@lifts("feature_dropout")
def feature_dropout(t: Trace, x: Value, p: float, train: bool) -> Value:
    return x.then("dropout", rate, channels=True) if (rate := rate_in_training(t, p, train)) else x
