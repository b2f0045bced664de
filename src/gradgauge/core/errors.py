"""The harness's own exceptions, and the wording of any exception for a report."""

import difflib
import dis
import re
import sys
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path

# An exception in one of these is the doing of whoever called it.
_LIBRARIES = {"torch", "numpy", "scipy", "numba", *sys.stdlib_module_names}
# A `raise` in one of these modules is no decision of the subject's. torch's optimizers can be
# subjects themselves, so only their base class counts.
_MACHINERY = re.compile(r"gradgauge\.|torch\.(?!optim\.(?!optimizer))|numpy\.|scipy\.")
COPY_PREFIX = "gradgauge-version-"  # Of the temporary folder that holds a copy of a commit.
NOT_DECLARED = "this version does not declare it"


class UsageError(ValueError):
    """A command or function cannot do its job. The message gives the cause and the remedy.

    The command line prints the message and exits with status 2.

    >>> raise UsageError("there is no file inputs.pt")
    Traceback (most recent call last):
    gradgauge.core.errors.UsageError: there is no file inputs.pt
    """


class DeviceLost(UsageError):
    """A card cannot be used again in this process, as after a failed device-side assert."""


class Unavailable(Exception):
    """Raise this in a workload or variant that cannot run on this machine.

    The case gets the status `unavailable`, with the message as its reason.

    >>> def make(generator):
    ...     raise Unavailable("this workload needs the package transformers")
    """


class Unloadable(Exception):
    """The declarations do not load. The message is the whole cause, as it was first worded."""


class Refusal(Exception):
    """The harness has recognised that a subject does not offer something."""


def is_deliberate(error: BaseException) -> bool:
    """Return whether an explicit `raise` or `assert` in the subject's own code is behind an error.

    A `ValueError` from unpacking a tuple, or from inside a library that the subject misused, is an
    accident. The functions that torch offers for assertions count as the caller's own.
    """
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    if trace is None or isinstance(error, Refusal):
        return isinstance(error, Refusal)
    code, module = trace.tb_frame.f_code, str(trace.tb_frame.f_globals.get("__name__"))
    if module == "torch":
        return code.co_name in ("_assert", "_check_with")
    foreign = _MACHINERY.match(module) or module.partition(".")[0] in sys.stdlib_module_names
    return dis.opname[code.co_code[trace.tb_lasti]] == "RAISE_VARARGS" and not foreign


def describe(error: BaseException) -> str:
    """Return an exception's type and message on one line."""
    message = " ".join(str(error).split())[:400]
    if isinstance(error, Unloadable):
        return message
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def locate(error: BaseException, *, in_harness: bool = False) -> str:
    """Return the file and line of the innermost frame in the user's code, or in the harness."""
    if isinstance(error, SyntaxError) and error.filename:
        return place_in_source(error.filename, error.lineno or 1)
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in _LIBRARIES and (package == "gradgauge") == in_harness:
            return place_in_source(frame.f_code.co_filename, line)
    return ""


def place_in_source(filename: str, line: int) -> str:
    path, here = Path(re.sub(rf"^.*[/\\]{COPY_PREFIX}\w+.\w+.", "", filename)), Path.cwd()
    return f"{path.relative_to(here) if path.is_relative_to(here) else path}:{line}"


def explain(error: BaseException) -> str:
    """Describe an exception on one line, with its place in the user's code."""
    return describe(error) + (f" (at {place})" if (place := locate(error)) else "")


def command_failure(error: BaseException) -> str:
    """Return the message for an exception that stops a command and is no subject's fault."""
    if isinstance(error, UsageError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return f"internal error at {locate(error, in_harness=True)}: {describe(error)}"


def some_of(items: Sequence[str], most: int) -> str:
    """List the first few items, and say how many more there are."""
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if items[most:] else "")


def unknown(kind: str, name: str, known: Iterable[str]) -> UsageError:
    """Return the error for a name that does not exist, with the nearest one and all the choices."""
    choices = list(dict.fromkeys(known))
    close = difflib.get_close_matches(name, choices, n=1)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    return UsageError(f"there is no {kind} {name!r}.{guess} Choose from: {', '.join(choices)}.")
