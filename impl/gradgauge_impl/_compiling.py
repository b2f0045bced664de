"""Keeping torch.compile out of the kernels, at no cost to a call that is not being compiled."""

from collections.abc import Callable
from typing import Any

import torch

from gradgauge_impl._precision import Arguments, Result
from gradgauge_impl._torch_internals import disable_compiler


def opaque(
    shapes: Callable[..., Any],
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """To the compiler the function is one operation. `shapes` makes empty results for it."""

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        name = f"gradgauge::{function.__name__.lstrip('_')}"
        operation = torch.library.custom_op(name, function, mutates_args=())
        operation.register_fake(shapes)
        return _when_compiling(operation, function)

    return decorate


def uncompiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """The compiler breaks its graph around the function."""
    return _when_compiling(disable_compiler(function), function)


def _when_compiling(
    special: Callable[..., Any], plain: Callable[Arguments, Result]
) -> Callable[Arguments, Result]:
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        result: Result = (special if torch.compiler.is_compiling() else plain)(*args, **kwargs)
        return result

    return call
