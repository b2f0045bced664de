"""One entry of a table of oracles."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Formula:
    """What an operator computes.

    Args:
        compute: Takes the operator's arguments by their names in its schema, with `self` as `x`.
            Its tensors are float64 on the CPU. It returns the results in the operator's order, with
            None for any that only the kernel's own backward pass reads.
        convention: Whether it is a second right answer, beside that of the CPU's kernel.
        warning: What the user should know if a kernel follows this convention.
        unless: A variable that turns the convention off when it is 1.
    """

    compute: Callable[..., Any]
    convention: bool = False
    warning: str = ""
    unless: str = ""

    @property
    def applies(self) -> bool:
        return not self.unless or os.environ.get(self.unless) != "1"


class Unsupported(Exception):
    """A formula does not cover these arguments. The message is a sentence about the call."""
