"""A hash of the code that defines one benchmark, which ignores the rest of its file."""

import ast
import inspect
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from gradgauge.declarations.fingerprint import fingerprint


def definition(function: Callable[..., Any], implied: Iterable[str]) -> str:
    """Hash a function, and all in its file that it refers to by name, directly or not.

    Imports and comments do not count. So a file may gain a benchmark, with the imports and helpers
    that it needs, and the others stay the same.

    Args:
        function: The benchmark.
        implied: The names that count without being mentioned, such as "setup".
    """
    function, found = inspect.unwrap(function), dict[str, None]()
    with suppress(TypeError, OSError, SyntaxError):  # It has no source.
        *owner, own = function.__qualname__.split(".")
        statements = _statements(Path(inspect.getfile(function)))
        names, scopes = [own, *owner, *implied], ["", *owner]
        for name in names:
            for node in (node for scope in scopes for node in statements.get((scope, name), ())):
                if isinstance(node, ast.ClassDef) and name in scopes:
                    # Its other methods may be other benchmarks, and count only when they are used.
                    parts = [*node.bases, *node.decorator_list]
                    scopes += [ast.unparse(base) for base in node.bases]
                else:
                    parts = [node]
                for part in parts:
                    found[ast.unparse(part)] = None
                    names += [x for x in dict.fromkeys(_mentioned(part)) if x not in names]
    return fingerprint(sorted(found))


@cache
def _statements(file: Path) -> dict[tuple[str, str], list[Any]]:
    """Return the statements that bind each name, by their class and that name."""
    found: dict[tuple[str, str], list[Any]] = {}
    module = ast.parse(file.read_bytes())
    scopes: list[Any] = [module, *(node for node in module.body if isinstance(node, ast.ClassDef))]
    for scope in scopes:
        for node in scope.body:
            stored = (x for x in ast.walk(node) if isinstance(x, ast.Name))
            names = {x.id for x in stored if isinstance(x.ctx, ast.Store)}
            for name in [node.name] if hasattr(node, "name") else names:
                found.setdefault((getattr(scope, "name", ""), name), []).append(node)
    return found


def _mentioned(node: ast.AST) -> Iterable[str]:
    """An argument counts too, since it may name a fixture."""
    fields = (getattr(part, key, None) for part in ast.walk(node) for key in ("id", "attr", "arg"))
    return filter(None, fields)
