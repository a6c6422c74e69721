"""The options of rotary positions, shared by `rope` and the attention operators."""

from math import inf, log, sqrt
from typing import Any

from netdsl.operators.arguments import KEYWORD_ONLY, Choice, Condition, Field, Flag, Float, Int, Size, when
from netdsl.operators.lowering import Lowering, Port, call, new, reference, unless
from netdsl.operators.record import Args
from netdsl.operators.rules import Rules
from netdsl.shapes.dims import Dim, Shape, product

from ._spatial import SpatialExtents

_SCALINGS = {
    "linear": "impl/rotary.py:LinearScaling",
    "ntk": "impl/rotary.py:NtkScaling",
    "yarn": "impl/rotary.py:YarnScaling",
    "llama3": "impl/rotary.py:Llama3Scaling",
}
#: Past the original length, these turn all positions anew, so no cache could hold their keys.
_BY_LENGTH = ("longrope", "dynamic")


class _Factors(Field[tuple[float, ...]]):
    type = "list of floats"
    constraints = "each above 0"

    def accepts(self, value: Any) -> bool:
        is_list = isinstance(value, list | tuple)
        return is_list and all(type(each) in (int, float) and 0 < each < inf for each in value)

    def normalize(self, value: Any) -> Any:
        return tuple(map(float, value))


def present(**keywords: object) -> dict[str, object]:
    """The keywords that are not None."""
    return {name: value for name, value in keywords.items() if value is not None}


_LLAMA3, _YARN = when(rope_scaling="llama3"), when(rope_scaling="yarn")
_LONGROPE = when(rope_scaling="longrope")


class RotaryArgs(Args):
    _ = KEYWORD_ONLY
    rope_interleaved = Flag.field(False, "Pair neighbouring features (GPT-J), not halves.")
    rope_scaling = Choice.field(
        "none",
        "How to stretch to longer inputs. `dynamic` and `longrope` take no more than "
        "`rope_original_length` tokens, up to which `dynamic` is plain RoPE.",
        ("none", *_SCALINGS, *_BY_LENGTH),
    )
    rope_scale = Float.field(
        1.0,
        "The stretch factor.",
        low=1e-3,
        high=1e6,
        needs=when(rope_scaling=(*_SCALINGS, *_BY_LENGTH)),
        sample=(4,),
    )
    rope_original_length = Int.field(
        None,
        "The length before stretching: by default 8192 for llama3, and else 4096.",
        needs=when(rope_scaling=("yarn", "llama3", *_BY_LENGTH)),
    )
    rope_low_freq_factor = Float.field(
        1.0, "Frequencies with fewer turns are slowed.", above=0, needs=_LLAMA3
    )
    rope_high_freq_factor = Float.field(4.0, "Frequencies with more turns are kept.", above=0, needs=_LLAMA3)
    rope_beta_slow = Float.field(1.0, "Frequencies with fewer turns are slowed.", low=1e-6, needs=_YARN)
    rope_beta_fast = Float.field(32.0, "Frequencies with more turns are kept.", low=1e-6, needs=_YARN)
    rope_truncate = Flag.field(True, "Round the blended range out to whole feature pairs.", needs=_YARN)
    rope_attention_factor = Float.field(
        None,
        "Multiplies the rotated features; by default `0.1 * ln(rope_scale) + 1` for yarn, and "
        "`sqrt(1 + ln(rope_scale) / ln(rope_original_length))` for longrope.",
        above=0,
        needs=when(rope_scaling=("yarn", "longrope")),
    )
    rope_mscale = Float.field(
        None,
        "DeepSeek's form of that factor: `m(rope_mscale) / m(rope_mscale_all_dim)`, where `m(s)` is "
        "`0.1 * s * ln(rope_scale) + 1`.",
        above=0,
        needs=_YARN,
    )
    rope_mscale_all_dim = Float.field(None, "Goes with `rope_mscale`.", low=0, needs=_YARN)
    rope_short_factor = _Factors.field(None, "Divides the frequency of each pair.", needs=_LONGROPE)
    rope_long_factor = _Factors.field(
        None, "The same past the original length. If the two are equal, any length is taken.", needs=_LONGROPE
    )
    #: The number of features that turn, and the grid of the tokens if there is one.
    rotated: Dim
    grid: Shape | None
    position_ids: Port | None


def theta_argument(needs: Condition | None = None) -> Field[float]:
    return Float.field(10000.0, "Base of the rotary frequencies.", above=1, needs=needs, sample=(500.0,))


def partial_argument(needs: Condition | None = None) -> Field[Dim | None]:
    help = "Rotate only this many leading features of each head (GPT-NeoX)."
    return Size.field(None, help, low=2, needs=needs, sample=(2,))


def grid_argument(needs: Condition | None = None) -> Field[Any]:
    help = "The grid that the tokens fill in row-major order, such as `(h, w)`. An int is a square."
    return SpatialExtents.field(None, help, needs=needs)


def solve_grid(a: RotaryArgs, rules: Rules, spatial_shape: Dim | Shape | None, tokens: Dim) -> None:
    a.grid = (
        spatial_shape if spatial_shape is None or isinstance(spatial_shape, tuple) else (spatial_shape,) * 2
    )
    if not a.grid:
        return
    if a.position_ids is not None:
        message = "`position_ids` and `spatial_shape` both say where the tokens are: choose one"
        rules.refuse(message, code="E_ARGUMENT", argument="spatial_shape")
    for size in a.grid:
        rules.at_least(size, 1, "a side of the grid is {0}, but must be at least 1")
    message = f"there are {{0}} tokens, but the grid ({', '.join(map(str, a.grid))}) has {{1}} cells"
    rules.equal(tokens, product(a.grid), message, "spatial_shape")


def require_rotation(a: RotaryArgs, rules: Rules, rotates: bool, condition: str) -> None:
    if a.position_ids is not None and not rotates:
        rules.refuse(f"`position_ids` has no effect without {condition}", code="E_ARGUMENT")


def free_grid_positions(a: RotaryArgs) -> Lowering | None:
    """A grid that depends on free dimensions is not the module's own, so each call passes its positions."""
    if not a.grid or all(isinstance(size, int) for size in a.grid):
        return None
    return call("impl/rotary.py:grid_positions", a.x, a.grid)


def solve_rotary(
    a: RotaryArgs, rules: Rules, tokens: Dim, head_dim: Dim, argument: str, rope_dim: Dim | None = None
) -> None:
    """`argument` is the one that decides `head_dim`."""
    a.rotated = head_dim
    if rope_dim is not None:
        a.rotated, argument = rope_dim, "rope_dim"
        rules.at_least(head_dim, rope_dim, "a head has {0} features, too few to rotate {1}", argument)
    rules.multiple(a.rotated, 2, "RoPE turns features in pairs, but a head has {0} to rotate", argument)
    if a.grid:
        message = "RoPE on this grid needs {1} features in a head, two for each axis, but there are {0}"
        rules.at_least(a.rotated, 2 * len(a.grid), message, argument)
    if a.rope_scaling in _BY_LENGTH:
        _solve_by_length(a, rules, tokens)
    if a.rope_low_freq_factor >= a.rope_high_freq_factor:
        _refuse_order(a, rules, "rope_low_freq_factor", "be below", "rope_high_freq_factor")
    if a.rope_beta_slow > a.rope_beta_fast:
        _refuse_order(a, rules, "rope_beta_slow", "be below or equal to", "rope_beta_fast")
    if (a.rope_mscale is None) != (a.rope_mscale_all_dim is None):
        # Libraries disagree on what one of them means alone.
        message = "`rope_mscale` and `rope_mscale_all_dim` go together: give both, as the config does"
        given = "rope_mscale_all_dim" if a.rope_mscale is None else "rope_mscale"
        rules.refuse(message, code="E_ARGUMENT", argument=given)


def _solve_by_length(a: RotaryArgs, rules: Rules, tokens: Dim) -> None:
    for name in ("rope_short_factor", "rope_long_factor"):
        if (factors := getattr(a, name)) is not None:
            message = f"`{name}` is for {{0}} features, two for each of its numbers, but {{1}} are rotated"
            rules.equal(2 * len(factors), a.rotated, message, name)
    is_same_at_any_length = a.rope_short_factor is not None and a.rope_short_factor == a.rope_long_factor
    if a.grid or (a.position_ids is not None and not is_same_at_any_length):
        message = f"{a.rope_scaling} scaling goes by the number of tokens, so it takes no positions or grid"
        rules.refuse(message, code="E_ARGUMENT", argument="rope_scaling")
    if not is_same_at_any_length:
        message = f"{a.rope_scaling} scaling is computed for up to {{0}} tokens, but there are {{1}}"
        rules.at_least(a.rope_original_length or 4096, tokens, message, "rope_scaling")


def _refuse_order(a: RotaryArgs, rules: Rules, low: str, relation: str, high: str) -> None:
    message = f"`{low}` is {vars(a)[low]:g}, but must {relation} `{high}`, {vars(a)[high]:g}"
    rules.refuse(message, code="E_ARGUMENT", argument=low if rules.given(low) else high)


def yarn_magnitude(a: RotaryArgs, strength: float) -> float:
    return 0.1 * strength * log(max(a.rope_scale, 1)) + 1 if a.rope_scaling == "yarn" else 1.0


def _scaling(a: RotaryArgs) -> Lowering | None:
    if a.rope_short_factor is not None:
        return new("impl/rotary.py:PairScaling", a.rope_short_factor)
    if a.rope_scaling not in _SCALINGS:
        return None
    options = present(length=a.rope_original_length)
    if a.rope_scaling == "llama3":
        options |= {"low": a.rope_low_freq_factor, "high": a.rope_high_freq_factor}
    if a.rope_scaling == "yarn":
        options |= {"low": a.rope_beta_slow, "high": a.rope_beta_fast, "truncate": a.rope_truncate}
    return new(_SCALINGS[a.rope_scaling], a.rope_scale, **options)


def rotary(a: RotaryArgs, head_dim: Dim, theta: float) -> Lowering:
    gain = yarn_magnitude(a, a.rope_mscale or 1) / yarn_magnitude(a, a.rope_mscale_all_dim or 0)
    if a.rope_scaling == "longrope":
        gain = sqrt(1 + log(max(a.rope_scale, 1), max(a.rope_original_length or 4096, 2)))
    options = present(
        theta=unless(theta, 10000.0),
        scaling=_scaling(a),
        gain=unless(a.rope_attention_factor or gain, 1.0),
        rotate=reference("impl/rotary.py:rotate_neighbours") if a.rope_interleaved else None,
    )
    if a.grid and free_grid_positions(a):
        whole = new("impl/rotary.py:FreeGridRotary", a.rotated, len(a.grid), **options)
    elif a.grid:
        whole = new("impl/rotary.py:GridRotary", a.rotated, a.grid, **options)
    else:
        whole = new("impl/rotary.py:Rotary", a.rotated, **options)
    return whole if a.rotated == head_dim else new("impl/rotary.py:PartialRotary", whole)
