"""The error for a missing optional dependency."""

from importlib import import_module


def require_torch(user: str) -> None:
    try:
        import_module("torch")
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        message = f"`{user}` needs torch, which is not installed; run `pip install 'netdsl[torch]'`"
        raise ModuleNotFoundError(message, name="torch") from None
