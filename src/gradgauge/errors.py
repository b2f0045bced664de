"""The two exceptions that the harness treats as answers, and how it words the others."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """A command cannot do its job. The message gives the cause and the remedy."""


class Unavailable(Exception):
    """A case cannot be measured here, through no fault of its subject."""


def describe(error: BaseException) -> str:
    """An exception on one line."""
    message = " ".join(str(error).split())[:400]
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def unknown(kind: str, name: str, known: Iterable[str]) -> UsageError:
    choices = list(dict.fromkeys(known))
    close = difflib.get_close_matches(name, choices, n=1)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    return UsageError(f"there is no {kind} {name!r}.{guess} Choose from: {', '.join(choices)}.")
