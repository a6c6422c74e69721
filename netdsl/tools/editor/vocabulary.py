"""What the editor says about the words of the language itself. Operators describe themselves."""

_KAIMING = 'a=0.0, mode="fan_in", nonlinearity="leaky_relu"'

#: The parameters of each built-in, and what it gives.
FUNCTIONS = {
    "range": ("*bounds", "The ints below a stop, as in Python: `range(stop)` or `range(start, stop, step)`."),
    "len": ("items", "The number of items in a list, tuple, dict or string."),
    "enumerate": ("items, start=0", "Each item with its number."),
    "zip": ("*lists, strict=False", "The items of several lists, side by side."),
    "reversed": ("items", "The items, last first."),
    "min": ("*values", "The smallest of several values, or of one list."),
    "max": ("*values", "The largest of several values, or of one list."),
    "int": ("value", "A number without its fraction."),
    "float": ("value", "A number as a float."),
    "list": ("items=()", "A new list of the items."),
    "tuple": ("items=()", "A tuple of the items."),
    "dict": ("items=(), **keywords", "A new dict, from another one or from pairs."),
    "str": ("value=''", "A plain value as text."),
    "sorted": ("items, reverse=False", "A list of numbers or strings, in order."),
    "round": ("value, digits=None", "The nearest int, or the nearest number with that many digits."),
    "round_to": ("value, multiple", "The multiple of `multiple` that is nearest to `value`."),
    "glu_width": (
        "D, multiplier=4, multiple=8",
        "The gated hidden width that has the parameter count of a plain block `multiplier * D` wide.",
    ),
    "shared": (
        "block, *arguments",
        "One instance of a block or operator. All its calls use the same weights.",
    ),
    "unused": ("*tensors", "Keeps the weights of layers that reach no output. They never run."),
    "normal": ("mean=0.0, std=1.0", "For `init=`: a normal distribution."),
    "uniform": ("a=0.0, b=1.0", "For `init=`: a uniform distribution from `a` to `b`."),
    "truncated_normal": ("mean=0.0, std=1.0, a=-2.0, b=2.0", "For `init=`: a normal one cut to `a`..`b`."),
    "xavier_normal": ("gain=1.0", "For `init=`: normal, scaled by the fan-in and the fan-out."),
    "xavier_uniform": ("gain=1.0", "For `init=`: uniform, scaled by the fan-in and the fan-out."),
    "kaiming_normal": (_KAIMING, "For `init=`: normal, scaled by the fan that `mode` names."),
    "kaiming_uniform": (_KAIMING, "For `init=`: uniform, scaled by the fan that `mode` names."),
    "orthogonal": ("gain=1.0", "For `init=`: a random orthogonal matrix."),
}

#: What the calls in a `weights` declaration mean. They are no layers.
WEIGHT_ACTIONS = {
    "transpose": ("*name, axes=None", "Transposes a stored weight, and renames it if a name is given."),
    "split": ("*names, axis=0, groups=1", "Cuts a fused stored weight into one part for each name."),
    "reshape": ("*name", "Gives a stored weight this network's shape, and renames it if a name is given."),
}

#: The same for a `config` declaration.
CONFIG_FORMS = {
    "default": ("param, value", "The key sets the param, and a config without the key means `value`."),
    "choice": ("param, values", "The key sets the param, by a dict from the config's values to the param's."),
    "rope": ("theta, scaling, base", "RoPE's settings, in any spelling, set these two params."),
}

SETTINGS = {
    "name": "The layer's name in the table and in state-dict keys.",
    "init": 'How its weights start, by key or glob: `init={"weight": normal(std=0.02), "bias": 0}`.',
    "trainable": 'Freezes all its weights or some: `trainable=False`, `trainable={"bias": False}`.',
    "tie": 'Makes its `weight` that of another layer: `tie="wte"`.',
}

DECLARATIONS = {
    "input": "Declares an input: `input ids: int64[B, T]`. Capitalised names in it are free dimensions.",
    "output": "Declares a result: `output: [B, 10]`, or `output logits` for a variable's final value.",
    "param": "Declares a value that `--set` can override: `param width = 768`.",
    "dtype": "Declares the compute dtype: `dtype: bfloat16`.",
    "extern": "Declares a block whose torch module the caller supplies: `extern eye(x: [B, 3]) -> [B, 8]`.",
    "weights": "Declares how the keys of a checkpoint map to this network's.",
    "config": 'Declares how a `config.json` sets the params: `config: {"hidden_size": width}`.',
}

MEMBERS = ("shape", "append", "pop", "get", "keys", "values", "items")
