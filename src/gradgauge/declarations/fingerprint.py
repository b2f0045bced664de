"""A hash of what defines a measurement: values and code, but not comments, docstrings or layout.

Results with different fingerprints belong to different series.
"""

import ast
import dataclasses
import hashlib
import inspect
import linecache
import sys
from collections.abc import Iterator, Mapping
from functools import cache, cached_property, partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch

from gradgauge.core.tensors import raw_bytes

# Code of these is described by the environment, not by the fingerprint.
_LIBRARIES = {"torch", "numpy", "scipy", *sys.stdlib_module_names, "gradgauge"}
# These parts of the harness make inputs, so their code counts.
_INPUT_MAKERS = {
    *(f"gradgauge.declarations.{name}" for name in ("models", "histories", "hard", "regimes")),
    "gradgauge.subjects.captured",
    "gradgauge.subjects.optimizer.scenarios",
}


def fingerprint(*parts: Any) -> str:
    return hashlib.sha256("\0".join(_tokens(parts, set())).encode()).hexdigest()[:16]


def _tokens(value: Any, seen: set[int]) -> Iterator[str]:
    if isinstance(value, partial):
        yield from _tokens((value.func, value.args, value.keywords), seen)
    elif isinstance(value, Mapping):
        yield from _tokens(sorted(value.items(), key=lambda item: repr(item[0])), seen)
    elif isinstance(value, list | tuple):
        yield f"[{len(value)}"
        for item in value:
            yield from _tokens(item, seen)
    elif isinstance(value, set | frozenset):
        yield from sorted(map(repr, value))
    elif isinstance(value, torch.Tensor):
        yield f"{value.dtype}{tuple(value.shape)}{hashlib.sha256(raw_bytes(value)).hexdigest()}"
    elif isinstance(value, FunctionType):
        yield from _function_tokens(inspect.unwrap(value), seen)
    elif hasattr(type(value), "series_definition"):
        yield from _tokens(value.series_definition(), seen)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = (field.name for field in dataclasses.fields(value))
        yield from _tokens({name: getattr(value, name, None) for name in names}, seen)
        yield from _class_tokens(type(value), seen)
    elif value is None or isinstance(value, str | bytes | int | float | range | torch.dtype):
        yield repr(value)
    elif (wrapped := _attribute(value, "__wrapped__")) is not None:
        yield from _tokens(wrapped, seen)
    elif isinstance(value, property | cached_property):
        yield from _tokens(value.fget if isinstance(value, property) else value.func, seen)
    elif not isinstance(value, ModuleType):
        yield str(_attribute(value, "__qualname__") or type(value).__qualname__)
        owner = value.__self__ if isinstance(value, MethodType) else value
        for part in owner.modules() if isinstance(owner, torch.nn.Module) else [owner]:
            yield from _class_tokens(part if isinstance(part, type) else type(part), seen)


def _class_tokens(cls: type, seen: set[int]) -> Iterator[str]:
    """The methods and constants of a class and of its bases."""
    for base in cls.__mro__:
        if id(base) not in seen and not _is_library(base.__module__):
            seen.add(id(base))
            body = vars(base).items()
            yield from _tokens({k: v for k, v in body if callable(v) or k[:2] != "__"}, seen)


def _function_tokens(function: FunctionType, seen: set[int]) -> Iterator[str]:
    if id(function) in seen or _is_library(function.__module__):
        yield function.__qualname__
        return
    seen.add(id(function))
    code = function.__code__
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    definitions = _definitions(source).get(code.co_firstlineno, [])
    if not definitions:  # Typed at a prompt.
        yield code.co_code.hex()
    scope = {**function.__globals__, **inspect.getclosurevars(function).nonlocals}
    for name in code.co_varnames:
        scope.pop(name, None)
    yield from _tokens((function.__defaults__, function.__kwdefaults__), seen)
    for definition in definitions:
        yield ast.unparse(definition)
        for node in ast.walk(definition):
            yield from (
                _tokens(_referent(node, scope), seen) if _names_something(node, scope) else ()
            )


def _names_something(node: ast.AST, scope: dict[str, Any]) -> bool:
    if isinstance(node, ast.Attribute):
        owner = _referent(node.value, scope) if _names_something(node.value, scope) else None
        return isinstance(owner, ModuleType) and not _is_library(owner.__name__)
    return isinstance(node, ast.Name) and node.id in scope and not node.id.startswith("__")


def _referent(node: ast.AST, scope: dict[str, Any]) -> Any:
    if isinstance(node, ast.Attribute):
        return _attribute(_referent(node.value, scope), node.attr)
    assert isinstance(node, ast.Name)
    return scope[node.id]


def _attribute(owner: object, name: str) -> Any:
    try:
        return getattr(owner, name)
    except Exception:  # A placeholder for a missing package raises an ImportError.
        return None


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES and module not in _INPUT_MAKERS


@cache
def _definitions(source: str) -> dict[int, list[ast.AST]]:
    """A file's functions by first line, without docstrings and annotations."""
    found: dict[int, list[ast.AST]] = {}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.Lambda):
            found.setdefault(node.lineno, []).append(node)
        elif isinstance(node, ast.FunctionDef):
            node.returns = None
            if ast.get_docstring(node) is not None:
                node.body = node.body[1:] or [ast.Pass()]
            first = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
            found.setdefault(first, []).append(node)
    return found
