"""The options of rotary positions, shared by `rope` and the attention operators."""

from collections.abc import Callable
from math import log

from netdsl.operators import (
    Args,
    Argument,
    Choice,
    Dim,
    Flag,
    Float,
    Int,
    Lowering,
    Rules,
    Size,
    Spatial,
    new,
    product,
    reference,
    unless,
)

Condition = tuple[str, Callable[[Args], object]]

_SCALINGS = {
    "linear": "impl/rotary.py:LinearScaling",
    "ntk": "impl/rotary.py:NtkScaling",
    "yarn": "impl/rotary.py:YarnScaling",
    "llama3": "impl/rotary.py:Llama3Scaling",
}


def present(**keywords: object) -> dict[str, object]:
    """The keywords that are not None."""
    return {name: value for name, value in keywords.items() if value is not None}


def _scaled_by(*kinds: str) -> Condition:
    return "rope_scaling=" + " or ".join(f'"{kind}"' for kind in kinds), lambda a: a.rope_scaling in kinds


def rotary_arguments(needs: Condition | None = None, theta: str = "rope_theta") -> tuple[Argument, ...]:
    scalings = tuple(_SCALINGS)
    llama3, yarn = _scaled_by("llama3"), _scaled_by("yarn")
    return (
        Float(theta, 10000.0, "Base of the rotary frequencies.", above=1, needs=needs, sample=(500.0,)),
        Flag("rope_interleaved", False, "Pair neighbouring features (GPT-J), not halves.", needs=needs),
        Choice("rope_scaling", "none", "How to stretch to longer inputs.", ("none", *scalings), needs=needs),
        Float(
            "rope_scale",
            1.0,
            "The stretch factor.",
            low=1e-3,
            high=1e6,
            needs=_scaled_by(*scalings),
            sample=(4,),
        ),
        Int(
            "rope_original_length",
            None,
            "The length before stretching: by default 4096 for yarn and 8192 for llama3.",
            needs=_scaled_by("yarn", "llama3"),
        ),
        Float("rope_low_freq_factor", 1.0, "Frequencies with fewer turns are slowed.", above=0, needs=llama3),
        Float("rope_high_freq_factor", 4.0, "Frequencies with more turns are kept.", above=0, needs=llama3),
        Float("rope_beta_slow", 1.0, "Frequencies with fewer turns are slowed.", low=1e-6, needs=yarn),
        Float("rope_beta_fast", 32.0, "Frequencies with more turns are kept.", low=1e-6, needs=yarn),
        Flag("rope_truncate", True, "Round the blended range out to whole feature pairs.", needs=yarn),
        Float(
            "rope_attention_factor",
            None,
            "Multiplies the rotated features; by default `0.1 * ln(rope_scale) + 1`.",
            above=0,
            needs=yarn,
        ),
        Float(
            "rope_mscale",
            None,
            "DeepSeek's form of that factor: `m(rope_mscale) / m(rope_mscale_all_dim)`, where `m(s)` is "
            "`0.1 * s * ln(rope_scale) + 1`.",
            above=0,
            needs=yarn,
        ),
        Float("rope_mscale_all_dim", None, "Goes with `rope_mscale`.", low=0, needs=yarn),
    )


def partial_argument(needs: Condition | None = None) -> Argument:
    help = "Rotate only this many leading features of each head (GPT-NeoX)."
    return Size("rope_dim", None, help, low=2, needs=needs, sample=(2,))


def grid_argument(needs: Condition | None = None) -> Argument:
    help = "The grid that the tokens fill in row-major order, such as `(h, w)`. An int is a square."
    return Spatial("spatial_shape", None, help, needs=needs)


def solve_grid(a: Args, rules: Rules) -> None:
    """Sets `a.grid` to a tuple that holds the `a.T` tokens, or to None."""
    a.grid = (a.spatial_shape,) * 2 if isinstance(a.spatial_shape, int) else a.spatial_shape
    if a.grid:
        message = f"there are {{0}} tokens, but the grid {a.grid} has {{1}} cells"
        rules.equal(a.T, product(a.grid), message, "spatial_shape")


def solve_rotary(a: Args, rules: Rules, head_dim: Dim, argument: str) -> None:
    """Sets `a.rotated`, the number of features that turn. `argument` is the one that decides `head_dim`."""
    a.rotated = head_dim
    if getattr(a, "rope_dim", None) is not None:
        a.rotated, argument = a.rope_dim, "rope_dim"
        rules.at_least(head_dim, a.rope_dim, "a head has {0} features, too few to rotate {1}", argument)
    rules.multiple(a.rotated, 2, "RoPE turns features in pairs, but a head has {0} to rotate", argument)
    if a.grid:
        message = "RoPE on this grid needs {1} features in a head, two for each axis, but there are {0}"
        rules.at_least(a.rotated, 2 * len(a.grid), message, argument)
    if a.rope_low_freq_factor >= a.rope_high_freq_factor:
        _refuse_order(a, rules, "rope_low_freq_factor", "be below", "rope_high_freq_factor")
    if a.rope_beta_slow > a.rope_beta_fast:
        _refuse_order(a, rules, "rope_beta_slow", "be below or equal to", "rope_beta_fast")
    if (a.rope_mscale is None) != (a.rope_mscale_all_dim is None):
        # Libraries disagree on what one of them means alone.
        message = "`rope_mscale` and `rope_mscale_all_dim` go together: give both, as the config does"
        given = "rope_mscale_all_dim" if a.rope_mscale is None else "rope_mscale"
        rules.refuse(message, code="E_ARGUMENT", argument=given)


def _refuse_order(a: Args, rules: Rules, low: str, relation: str, high: str) -> None:
    message = f"`{low}` is {getattr(a, low):g}, but must {relation} `{high}`, {getattr(a, high):g}"
    rules.refuse(message, code="E_ARGUMENT", argument=low if rules.given(low) else high)


def yarn_magnitude(a: Args, strength: float) -> float:
    return 0.1 * strength * log(max(a.rope_scale, 1)) + 1 if a.rope_scaling == "yarn" else 1.0


def _scaling(a: Args) -> Lowering | None:
    if a.rope_scaling == "none":
        return None
    options = present(length=a.rope_original_length)
    if a.rope_scaling == "llama3":
        options |= {"low": a.rope_low_freq_factor, "high": a.rope_high_freq_factor}
    if a.rope_scaling == "yarn":
        options |= {"low": a.rope_beta_slow, "high": a.rope_beta_fast, "truncate": a.rope_truncate}
    return new(_SCALINGS[a.rope_scaling], a.rope_scale, **options)


def rotary(a: Args, head_dim: Dim, theta: float) -> Lowering:
    yarn_gain = yarn_magnitude(a, a.rope_mscale or 1) / yarn_magnitude(a, a.rope_mscale_all_dim or 0)
    options = present(
        theta=unless(theta, 10000.0),
        scaling=_scaling(a),
        gain=unless(a.rope_attention_factor or yarn_gain, 1.0),
        rotate=reference("impl/rotary.py:rotate_neighbours") if a.rope_interleaved else None,
    )
    if a.grid:
        whole = new("impl/rotary.py:GridRotary", a.rotated, a.grid, **options)
    else:
        whole = new("impl/rotary.py:Rotary", a.rotated, **options)
    return whole if a.rotated == head_dim else new("impl/rotary.py:PartialRotary", whole)
