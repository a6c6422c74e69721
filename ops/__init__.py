"""The built-in operators: a module of declarations for each category, and their torch code in `impl/`."""

# Searched in this order and imported on first use, so the common categories come first.
CATEGORIES = (
    "dense",
    "activation",
    "arithmetic",
    "normalization",
    "sequence",
    "embedding",
    "attention",
    "convolution",
    "pooling",
    "shape",
    "joining",
    "slicing",
    "regularization",
    "resampling",
    "vision",
    "constants",
    "einstein",
    "recurrent",
    "state_space",
    "losses",
    "tensors",
    "notation",
)
