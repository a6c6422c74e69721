"""Makes the module that a command line names. It runs the Python that the user named, and no other."""

import ast
import importlib
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from difflib import get_close_matches
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from netdsl.diagnostics.source import Span
from netdsl.diagnostics.wording import listing
from netdsl.importer.places import heading_span, is_users_file

_FORMS = (
    "mine.py:Net, package.module:factory, timm:NAME, torchvision:NAME, hf://owner/name or a model's folder"
)


class BadSource(ValueError):
    """The module cannot be made as it was named."""


class Origin(NamedTuple):
    module: nn.Module
    #: For the file that is written.
    name: str
    #: By the keywords of `forward`, or with None its first argument, if they are known.
    inputs: dict[str | None, torch.Tensor] | None = None
    #: The function that makes it.
    maker: Span | None = None


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise BadSource(
            f"this needs {name}, which cannot be imported ({error}); install it with pip"
        ) from None


def find_origin(source: str) -> Origin:
    """Arguments of the constructor are literals in brackets, as in `mine.py:Net(64, classes=10)`."""
    head, bracket, rest = source.partition("(") if source.endswith(")") else (source, "", "")
    home, _, name = head.rpartition(":")
    if not name or "/" in name or "\\" in name or not home or head.endswith(".py"):
        home, name = head, ""
    args, kwargs = _arguments(bracket + rest)
    with _running(source):
        if home in ("timm", "torchvision") and name:
            return _vision_model(home, name, kwargs)
        if not name and not home.endswith(".py"):
            raise BadSource(f"{source} is no file or folder; name a model as {_FORMS}")
        file = _python_module(home)
        name = name or _only_class(file, home)
        maker = _member(file, home, name)
        module = _made(maker, f"{home}:{name}", args, kwargs)
        return Origin(module, _default_name(home, name), maker=heading_span(maker))


def _arguments(text: str) -> tuple[list[Any], dict[str, Any]]:
    try:
        call = ast.parse(f"f{text or '()'}", mode="eval").body
        if isinstance(call, ast.Call) and all(each.arg for each in call.keywords):
            return list(map(ast.literal_eval, call.args)), {
                str(each.arg): ast.literal_eval(each.value) for each in call.keywords
            }
    except (SyntaxError, ValueError):
        pass
    raise BadSource(
        f"the arguments {text} must be literals; for others, write a function that makes the model"
    )


@contextmanager
def _running(source: str) -> Iterator[None]:
    """The user's code sees no arguments of ours, and what it prints stays out of our own output."""
    arguments, sys.argv = sys.argv, sys.argv[:1]
    try:
        with redirect_stdout(sys.stderr):
            yield
    except BadSource:
        raise
    except (Exception, SystemExit) as error:
        frames = [each for each in traceback.extract_tb(error.__traceback__) if is_users_file(each.filename)]
        frames = [each for each in frames if not each.filename.startswith("<frozen")]
        place = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        raise BadSource(f"making {source} fails{place}: {type(error).__name__}: {error}") from error
    finally:
        sys.argv = arguments


def _python_module(home: str) -> ModuleType:
    if not home.endswith(".py"):
        sys.path.append(os.getcwd())
        try:
            return importlib.import_module(home)
        except ModuleNotFoundError as error:
            if not f"{home}.".startswith(f"{error.name}."):
                raise
            raise BadSource(f"there is no Python module `{home}`; name a model as {_FORMS}") from None
    path = Path(home).resolve()
    if not path.is_file():
        raise BadSource(f"there is no file {home}")
    # Inside a package it may have relative imports, and elsewhere it may import its neighbours.
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    sys.path[:0] = dict.fromkeys(map(str, (root, path.parent)))
    sys.path.append(os.getcwd())
    name = ".".join(path.relative_to(root).with_suffix("").parts)
    name = f"{name}_of_user" if name in sys.modules else name
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = file = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(file)
    return file


def _classes(file: ModuleType) -> list[str]:
    return [
        name
        for name, value in vars(file).items()
        if isinstance(value, type)
        and issubclass(value, nn.Module)
        and value.__module__.startswith(file.__name__)
    ]


def _only_class(file: ModuleType, home: str) -> str:
    match _classes(file):
        case [name]:
            return name
        case []:
            raise BadSource(
                f"{home} defines no torch module; name a function that makes one, as in {home}:make_model"
            )
        case names:
            raise BadSource(f"{home} defines {listing(names, most=8)}; choose one, as in {home}:{names[-1]}")


def _member(file: ModuleType, home: str, name: str) -> Any:
    found: Any = file
    for part in name.split("."):
        if not hasattr(found, part):
            close = get_close_matches(part, dir(found), 1)
            known = (
                f"did you mean `{close[0]}`?"
                if close
                else f"its modules are {listing(_classes(file), most=8) or 'none'}"
            )
            raise BadSource(f"{home} has no `{name}`; {known}")
        found = getattr(found, part)
    return found


def _made(maker: Callable[..., Any], spelling: str, args: list[Any], kwargs: dict[str, Any]) -> nn.Module:
    if isinstance(maker, nn.Module):
        return maker
    if not callable(maker):
        raise BadSource(
            f"{spelling} is a {type(maker).__name__}, not a torch module or a function that makes one"
        )
    signature = inspect.signature(maker)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        needed = [
            each.name
            for each in signature.parameters.values()
            if each.default is each.empty and each.kind < each.VAR_POSITIONAL
        ]
        example = ", ".join(f"{name}=..." for name in needed or signature.parameters)
        raise BadSource(
            f"{spelling} cannot be called: {error}; pass its arguments as literals, as in "
            f"'{spelling}({example})', or name a function that makes the model"
        ) from None
    module = maker(*args, **kwargs)
    if not isinstance(module, nn.Module):
        raise BadSource(f"{spelling} gives a {type(module).__name__}, not a torch module")
    return module


def _default_name(home: str, name: str) -> str:
    return Path(home).stem if home.endswith(".py") else name.rpartition(".")[2].lower()


def _vision_model(home: str, name: str, kwargs: dict[str, Any]) -> Origin:
    """With random weights, so that nothing is downloaded."""
    package = library(home)
    names = package.list_models() if home == "timm" else package.models.list_models()
    if name.partition(".")[0] not in names:
        close = get_close_matches(name, names, 3)
        raise BadSource(
            f"{home} has no model `{name}`" + (f"; the nearest are {listing(close)}" if close else "")
        )
    if home == "timm":
        module = package.create_model(name, **kwargs)
        channels, *sides = module.pretrained_cfg.get("input_size", (3, 224, 224))
        sides = (
            [kwargs["img_size"]] * 2
            if isinstance(kwargs.get("img_size"), int)
            else kwargs.get("img_size", sides)
        )
        return Origin(module, name, {None: torch.randn(2, kwargs.get("in_chans", channels), *sides)})
    builder = package.models.get_model_builder(name)
    backbone = (
        {"weights_backbone": None} if "weights_backbone" in inspect.signature(builder).parameters else {}
    )
    module = builder(**backbone | kwargs)
    side = getattr(module, "image_size", 299 if name.startswith("inception") else 224)
    return Origin(module, name, {None: torch.randn(2, 3, side, side)})
