"""Finding the code of a recorded call again, without starting the script that made the call.

A training script may overwrite a checkpoint as soon as it is imported. So a saved case names the
files that were running as scripts, and a replay reads the source of such a file before anything
imports it. The import goes ahead only if the file does nothing but define things, apart from what
is under `if __name__ == "__main__"`. If a case does not say which files were scripts, that rule
holds for every file that is not installed.
"""

import ast
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial, reduce
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from gradgauge.core.errors import UsageError, explain
from gradgauge.core.files import cache_folder
from gradgauge.core.torch_internals import kernel_files

_INSTALLED = re.compile(r".*/(?:site-packages|dist-packages|[Ll]ib/python[\d.]+t?)/(.*)")
_OWN_FOLDER = Path(__file__).parents[1]
_GUARDS = ("__name__ == '__main__'", "'__main__' == __name__")
_DEFINING_CALLS = re.compile(
    r"(torch\.library\.\w+|.*\.register_(autograd|fake|kernel)|torch\.(device|no_grad)|"
    r"(\w+\.)*(custom_op|custom_fwd|custom_bwd|once_differentiable|is_available|getLogger)|"
    r"(\w+\.)*(dataclass|field|cache|lru_cache)|staticmethod|classmethod|property)(\(.*\))?"
)


def running_scripts() -> set[str]:
    """Return the files whose top level is running: the script, and any that it is importing."""
    stack = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])
    files = (Path(f.f_code.co_filename) for f, _ in stack if f.f_code.co_name == "<module>")
    return {_short_name(file) for file in files if file.suffix == ".py" and not _is_ours(file)}


def function_name(function: type) -> str:
    """Return the "module:name" under which a replay looks for an autograd Function."""
    module = function.__module__
    if module == "__main__":
        module = Path(getattr(sys.modules[module], "__file__", module)).stem
    return f"{module}:{function.__qualname__}"


def kernel_modules(operation: Any) -> list[str]:
    """Return the modules that have given an operator kernels which torch itself does not have."""
    loaded = {getattr(m, "__dict__", {}).get("__file__"): n for n, m in list(sys.modules.items())}
    loaded = {
        file: name for file, name in loaded.items() if name not in ("__main__", "__mp_main__")
    }
    names = {loaded.get(file, Path(file).stem) for file in kernel_files(operation)}
    if not names and operation.namespace in sys.modules:  # A compiled extension, as torchvision.
        names = {operation.namespace}
    # Where torch.library has made the registration, torch does not record on whose behalf.
    names = {"__main__" if name == "torch.library" else name for name in names}
    return sorted(n for n in names if n.split(".")[0] not in ("torch", "torch_npu", "gradgauge"))


def finder(target: str, modules: Sequence[str], scripts: Sequence[str] | None) -> Callable[[], Any]:
    """Return a function that finds the operator or the Function named `target`.

    That function imports the user's code, so call it in a worker. `modules` register the operator's
    kernels, and `scripts` are the files that must not run, or None if they are not known.
    """
    return cache(partial(_find, target, modules, scripts))


def remove_stored_commands() -> None:
    """Delete the command lines, tokens included, that earlier releases kept in the cache folder."""
    folder = cache_folder() / "scripts"
    for note in folder.glob("*.json*"):
        if re.fullmatch(r"\.?[0-9a-f]{12}\.json(\.\d+\.tmp)?", note.name):
            with suppress(OSError):
                note.unlink()
    with suppress(OSError):
        folder.rmdir()


def _find(target: str, modules: Sequence[str], scripts: Sequence[str] | None) -> Any:
    module, is_function, name = target.partition(":")
    if is_function or modules:
        # It stays in place, since a forward pass may import something too.
        sys.meta_path.insert(0, _ScriptGuard(scripts))
        sys.path[:0] = [str(Path(script).parent.absolute()) for script in scripts or ()]
    what = f"the class {name}" if is_function else f"the code that registers {target}"
    remedy = (
        f"A replay never starts the script. Move {what} to the top level of a module that does not "
        "import the script, audit again, and replay where that module can be imported"
    )
    try:
        for each in modules:
            import_module(each)
        start = import_module(module) if is_function else torch.ops
        found: Any = reduce(getattr, (name or target).split("."), start)
    except (Exception, SystemExit) as error:
        cause = str(error) if isinstance(error, UsageError) else explain(error)[:120]
        raise UsageError(f"cannot find {target}: {cause}. {remedy}") from None
    if is_function and not (isinstance(found, type) and issubclass(found, torch.autograd.Function)):
        raise UsageError(f"{target} is no autograd Function")
    if modules and not set(modules) <= set(kernel_modules(found)):
        raise UsageError(f"cannot find the kernel that {target} had in training. {remedy}")
    return found


@dataclass(frozen=True)
class _ScriptGuard:
    """An import hook that refuses a script whose import would run it."""

    scripts: Sequence[str] | None

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        others = (each for each in sys.meta_path if not isinstance(each, _ScriptGuard))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec and spec.origin and self._may_be_a_script(file := Path(spec.origin)):
            for line in _running_lines(ast.parse(file.read_bytes())):
                raise UsageError(f"importing {file.name} would run its line {line}")
        return spec

    def _may_be_a_script(self, file: Path) -> bool:
        if file.suffix != ".py" or _is_ours(file):
            return False
        if installed := _INSTALLED.fullmatch(file.as_posix()):
            return installed[1] in (self.scripts or ())
        return self.scripts is None or file.name in (Path(each).name for each in self.scripts)


def _running_lines(node: ast.AST) -> Iterator[int]:
    """Yield the lines on which importing this code would do more than define things."""
    called = [node.func] if isinstance(node, ast.Call) else getattr(node, "decorator_list", [])
    yield from (each.lineno for each in called if not _DEFINING_CALLS.fullmatch(ast.unparse(each)))
    if isinstance(node, ast.For | ast.While | ast.With):
        yield node.lineno
    parts = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.If) and ast.unparse(node.test) in _GUARDS:
        parts = list(node.orelse)
    elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
        parts = [node.args, *getattr(node, "decorator_list", [])]
    for part in parts:
        yield from _running_lines(part)


def _is_ours(file: Path) -> bool:
    return file.is_relative_to(_OWN_FOLDER)


def _short_name(file: Path) -> str:
    """A saved case is passed around, so it holds no absolute path."""
    file, here = file.absolute(), Path.cwd()
    if installed := _INSTALLED.fullmatch(file.as_posix()):
        return installed[1]
    return file.relative_to(here).as_posix() if file.is_relative_to(here) else file.name
