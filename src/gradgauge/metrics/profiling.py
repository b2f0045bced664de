"""Splitting the cost of a call among the functions and operators that it runs.

The gate compares two such profiles to say why a case has regressed. A profile has three kinds of
part: the user's functions, the library functions that those call directly, and torch's operators.
What a library does inside a call counts for that call, apart from its operators and its callbacks.

Tracing operators is slow and would distort the functions' times, so there are two passes. The
first times the functions. The second times the operators, and takes that out of their callers.
"""

import gc
import math
import sys
import sysconfig
import time
import tracemalloc
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple

from torch import Tensor

from gradgauge.core import pulse
from gradgauge.core.torch_internals import TorchDispatchMode, leaves
from gradgauge.devices import Device
from gradgauge.metrics.timing import Timer
from gradgauge.subjects.driver import Prepared

# Seconds; bytes of tensors at the peak, after a call and after the first; bytes of Python's own.
Measure = Literal["time", "peak", "kept", "kept at first", "python"]

_HARNESS = str(Path(__file__).parents[1])
_LIBRARIES = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), "<")
# torch puts these between an operator's caller and a dispatch mode.
_WRAPPERS = ("_compile.py", "eval_frame.py")
_ENOUGH_SECONDS, _MOST_CALLS = 0.005, 50


class Site(NamedTuple):
    """A part of the work, and the line that called it. A function's name is "FILE:NAME"."""

    name: str
    caller: str = ""
    line: int = 0


class Profile(NamedTuple):
    rows: list[tuple[str, str, int, float, float]]  # A site, its calls and its amount, for one run.
    spans: dict[str, tuple[int, int]]  # The first and last line of each function.


def profile(timer: Timer, measure: Measure, seconds: float) -> Profile:
    """Profile the timer's call. `seconds` is its rough cost, which both sides must be given."""
    runs = min(math.ceil(_ENOUGH_SECONDS / seconds), _MOST_CALLS) if measure == "time" else 1
    functions = _Functions(_python_growth() if measure == "python" else time.perf_counter)
    operators = _Operators(timer.device, measure)
    for tracer in (functions, operators)[: 1 + timer.runs_operators]:
        for _ in range(runs):
            call = timer.anew() if timer.anew and measure == "kept at first" else timer.call
            _trace(tracer, call, measure)
    timer.runs_operators = bool(operators.calls)
    if measure not in ("time", "python"):
        functions.amounts.clear()
    rows = [
        (*site, tracer.calls[site] / runs, tracer.amounts[site] / runs)
        for tracer in (functions, operators)
        for site in {*tracer.calls, *tracer.amounts}
        if site.name
    ]
    return Profile(rows, functions.spans)


def _trace(tracer: "_Functions | _Operators", call: Prepared, measure: Measure) -> None:
    call.refresh()
    pulse.allow(None)  # A benchmark's own timeout is not meant for a traced run.
    collecting = gc.isenabled()
    gc.disable()
    if measure == "python":
        tracemalloc.start()
    try:
        with tracer.watching():
            call.run()
    finally:
        tracemalloc.stop()
        if collecting:
            gc.enable()


def _python_growth() -> Callable[[], float]:
    """Return a meter that adds up how far Python's memory rises between its readings."""
    total = level = 0

    def read() -> float:
        nonlocal total, level
        now, peak = tracemalloc.get_traced_memory()
        total, level = total + max(peak - level, 0), now
        tracemalloc.reset_peak()
        return total

    return read


@cache
def _origin(file: str) -> Literal["harness", "library", "user"]:
    if file.startswith(_HARNESS):
        return "harness"
    return "library" if file.startswith(_LIBRARIES) else "user"


def _function_name(code: CodeType) -> str:
    return f"{code.co_filename}:{code.co_qualname}"


def _library_name(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"


def _builtin_name(function: Any) -> str:
    """Return nothing for a function of torch's, since its operators say more."""
    owner = getattr(function, "__self__", None)
    module = getattr(function, "__module__", None) or type(owner).__module__
    if isinstance(owner, Tensor) or module.partition(".")[0] == "torch":
        return ""
    return f"{module}.{function.__qualname__}".removeprefix("builtins.")


class _Level(NamedTuple):
    site: Site  # What is charged while this level is the innermost.
    function: str = ""  # If it is a function whose own calls are parts, its name and its frame.
    frame: FrameType | None = None
    below_the_user: bool = False


class _Functions:
    """Charges what a meter shows to the innermost part, at every call and return."""

    def __init__(self, meter: Callable[[], float]) -> None:
        self.calls, self.amounts = Counter[Site](), defaultdict[Site, float](float)
        self.spans: dict[str, tuple[int, int]] = {}
        self._meter = meter

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._stack, self._last = [_Level(Site(""))], self._meter()
        sys.setprofile(self._event)
        try:
            yield
        finally:
            sys.setprofile(None)

    def _event(self, frame: FrameType, event: str, argument: Any) -> None:
        now, top = self._meter(), self._stack[-1]
        self.amounts[top.site] += now - self._last
        if event == "call":
            self._stack.append(self._entered(top, frame))
        elif event == "c_call":
            self._stack.append(self._leaf(top, _builtin_name(argument) if top.frame else ""))
        elif len(self._stack) > 1:
            self._stack.pop()
        self._last = self._meter()  # The tracer's own time counts for no one.

    def _entered(self, top: _Level, frame: FrameType) -> _Level:
        code = frame.f_code
        origin = _origin(code.co_filename)
        if origin == "harness":
            return _Level(top.site, below_the_user=top.below_the_user)
        if origin == "library" and top.below_the_user:
            return self._leaf(top, _library_name(frame) if top.frame else "")
        # Where no code is the user's, as with a subject from torch, the library's stands for it.
        if (name := _function_name(code)) not in self.spans:
            lines = [line for *_, line in code.co_lines() if line]
            self.spans[name] = code.co_firstlineno, max(lines, default=code.co_firstlineno)
        caller = next((level for level in reversed(self._stack) if level.frame), top)
        return _Level(self._counted(name, caller), name, frame, origin == "user")

    def _leaf(self, top: _Level, name: str) -> _Level:
        site = self._counted(name, top) if name else top.site
        return _Level(site, below_the_user=top.below_the_user)

    def _counted(self, name: str, caller: _Level) -> Site:
        site = Site(name, caller.function, (caller.frame and caller.frame.f_lineno) or 0)
        self.calls[site] += 1
        return site


class _Operators(TorchDispatchMode):
    """Counts the operators at each line, and measures their time or the tensors that they make."""

    def __init__(self, device: Device, measure: Measure) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls, self.amounts = Counter[Site](), defaultdict[Site, float](float)
        self._device, self._measure = device, measure
        self._blocks: list[tuple[Site, int]] = []  # In order. A freed one has a negative size.

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._blocks = []
        with self:
            yield
        blocks, held, peak = self._blocks[:], 0, (0, 0)
        for count, (_, size) in enumerate(blocks, 1):
            held += size
            peak = max(peak, (held, -count))
        for site, size in blocks[: -peak[1]] if self._measure == "peak" else blocks:
            self.amounts[site] += size

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        start = time.perf_counter()
        result = func(*args, **(kwargs or {}))
        self._device.synchronize()
        seconds = time.perf_counter() - start
        if func.namespace != "profiler":
            site, charged = _callers(str(func.overloadpacket), sys._getframe(1))
            self.calls[site] += 1
            if self._measure == "time":
                self.amounts[site] += seconds
                self.amounts[Site(charged)] -= seconds
            elif self._measure != "python":
                self._note_blocks(site, result, (args, kwargs))
        return result

    def _note_blocks(self, site: Site, result: Any, given: Any) -> None:
        old, new = (
            {id(x): x for x in (t.untyped_storage() for t in leaves(tree) if _is_dense(t))}
            for tree in (given, result)
        )
        for storage in (storage for key, storage in new.items() if key not in old):
            self._blocks.append((site, size := storage.nbytes()))
            weakref.finalize(storage, self._blocks.append, (site, -size))


def _is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and str(value.layout) == "torch.strided"


def _callers(operator: str, frame: FrameType | None) -> tuple[Site, str]:
    """Return an operator's site, and the part to which `_Functions` has charged its time."""
    frames: list[FrameType] = []
    while frame and frame.f_code is not _trace.__code__:
        file = frame.f_code.co_filename
        if (frames or not file.endswith(_WRAPPERS)) and _origin(file) != "harness":
            frames.append(frame)
        frame = frame.f_back
    if not frames:
        return Site(operator), ""
    index = next((i for i, x in enumerate(frames) if _origin(x.f_code.co_filename) == "user"), 0)
    name = _function_name(frames[index].f_code)
    charged = _library_name(frames[index - 1]) if index else name
    return Site(operator, name, frames[index].f_lineno), charged
