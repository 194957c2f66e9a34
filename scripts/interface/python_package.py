"""Lists the Python package by importing it. Every public name is defined in Python, so a mock
stands in for the extension module and nothing has to be built."""

import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from inspect import Parameter
from pathlib import Path
from typing import is_typeddict
from unittest.mock import Mock


def facts(folder: Path) -> Iterator[str]:
    """Yields the names, with their members and parameters."""
    sys.path.insert(0, str(folder))
    sys.modules["gpugc._native"] = Mock()
    package = importlib.import_module("gpugc")
    if (folder / "gpugc/py.typed").exists():
        yield "gpugc has py.typed"
    if hasattr(package, "__version__"):
        yield "gpugc.__version__"
    for name in package.__all__:
        yield from describe(f"gpugc.{name}", getattr(package, name))


def describe(path: str, value: object) -> Iterator[str]:
    """Yields the facts about one name."""
    yield path
    if inspect.isclass(value):
        yield from members(path, value)
    elif isinstance(value, property):
        yield f"{path} is a property"
        if value.fset:
            yield f"{path} can be set"
    elif callable(value):
        yield from parameters(path, value)


def members(path: str, cls: type) -> Iterator[str]:
    """Yields a class's bases, and its keys or its own and inherited members."""
    for base in cls.__mro__[1:-1]:
        yield f"{path} is a {base.__name__}"
    if is_typeddict(cls):
        for key, kind in cls.__annotations__.items():
            yield f"{path}[{key!r}]: {inspect.formatannotation(kind)}"
        return
    for owner in cls.__mro__:
        for name in vars(owner) if owner.__module__.startswith("gpugc") else ():
            member = getattr(cls, name)
            is_special_method = name.endswith("__") and inspect.isfunction(member)
            if is_special_method or not name.startswith("_"):
                yield from describe(f"{path}.{name}", member)


def parameters(path: str, function: Callable[..., object]) -> Iterator[str]:
    """Yields each way to pass each parameter, its default, and which must be given."""
    required = []
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        name, kind = parameter.name, parameter.kind
        if kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
            yield f"{path} takes {kind.description} arguments"
            continue
        if kind != Parameter.KEYWORD_ONLY:
            yield f"{path} takes {name} at position {position}"
        if kind != Parameter.POSITIONAL_ONLY and name != "self":
            yield f"{path} takes {name} by keyword"
        if parameter.default is Parameter.empty:
            required.append(name)
        else:
            yield f"{path} defaults to {name}={parameter.default!r}"
    yield f"{path} requires ({', '.join(required)})"
