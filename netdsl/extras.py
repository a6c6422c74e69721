"""Says how to install an optional part of netdsl."""


def install_advice(extra: str) -> str:
    """netdsl is not on PyPI, so its extras come from a clone."""
    return f'in your clone of netdsl, run: pip install ".[{extra}]"'
