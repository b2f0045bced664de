"""Finding the code of a recorded call again, which only the audited script may define.

A saved case is meant to be passed around, so it names no command. The cache of the machine that
made it remembers the script.
"""

import json
import os
import runpy
import sys
from collections.abc import Callable
from contextlib import chdir, suppress
from dataclasses import asdict, dataclass
from functools import cache, partial, reduce
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from gradgauge.errors import UsageError, explain
from gradgauge.files import cache_folder, digest, read_json, write_atomically
from gradgauge.torch_internals import TorchDispatchMode, intercepting_functions, running_node

# Set while a script runs only to define its code. An audit inside it then does nothing.
REPLAYING = "GRADGAUGE_REPLAYING"


@dataclass(frozen=True)
class Script:
    arguments: list[str]  # Its path comes first.
    folder: str

    @classmethod
    def running(cls) -> "Script | None":
        """This process's own, unless it is a notebook, a test runner or the like."""
        main = sys.modules["__main__"]
        path = Path(getattr(main, "__file__", ""))
        if path.suffix != ".py" or main.__spec__ is not None:
            return None
        return cls([str(path.absolute()), *sys.argv[1:]], str(Path.cwd()))

    def remember_for(self, case: Path) -> None:
        with suppress(UsageError):  # The case is of use without it.
            write_atomically(_note(case), json.dumps(asdict(self)))

    @classmethod
    def of(cls, case: Path) -> "Script | None":
        script = cls(**read_json(_note(case))) if _note(case).exists() else None
        return script if script and Path(script.folder, script.arguments[0]).exists() else None

    def run(self) -> object:
        with chdir(self.folder):
            sys.argv = list(self.arguments)
            sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
            return runpy.run_path(sys.argv[0], run_name="__main__")


def function_name(function: type) -> str:
    module = function.__module__
    if module == "__main__":
        module = Path(getattr(sys.modules[module], "__file__", module)).stem
    return f"{module}:{function.__qualname__}"


def finder(target: str, case: Path) -> Callable[[], Any]:
    """It runs the user's code, so call it in a worker."""
    return cache(partial(_find, target, case))


def _find(target: str, case: Path) -> Any:
    module, is_function, name = target.partition(":")
    script, found = Script.of(case), None
    try:
        if script or is_function:
            found = _run_until(target, script.run if script else partial(import_module, module))
        if found is None:
            start = import_module(module) if is_function else torch.ops
            found = reduce(getattr, (name or target).split("."), start)
    except Exception as error:
        raise UsageError(
            f"cannot find {target}: {explain(error)}. Replay the case where it was recorded, or in "
            "a folder from which its code can be imported"
        ) from None
    if is_function and not (isinstance(found, type) and issubclass(found, torch.autograd.Function)):
        raise UsageError(f"{target} is no autograd Function")
    return found


class _Reached(BaseException):
    """No Exception, so that the script does not catch it."""


_kept: list[Any] = []  # A script's registrations last only as long as its variables do.


def _run_until(target: str, run: Callable[[], object]) -> Any:
    seen: list[Any] = []

    def stop_at(found: Any) -> None:
        frames = sys._current_frames().values()
        while frames := [frame.f_back for frame in frames if frame.f_back]:  # type: ignore[assignment]
            _kept.extend((dict(frame.f_globals), dict(frame.f_locals)) for frame in frames)
        raise _Reached(found)

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            seen.extend([func] * (str(func) == target))
            if seen and running_node() is None:  # A backward pass does not survive an exception.
                stop_at(seen[0])
            return func(*args, **(kwargs or {}))

    def intercept(function: type, apply: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if function_name(function) == target:
            stop_at(function)
        return apply(*args, **kwargs)

    os.environ[REPLAYING] = "1"
    try:
        with Watch(), intercepting_functions(intercept):  # type: ignore[no-untyped-call]
            _kept.append(run())
    except _Reached as reached:
        return reached.args[0]
    except SystemExit:
        pass
    return None


def _note(case: Path) -> Path:
    return cache_folder() / "scripts" / f"{digest(case)}.json"
