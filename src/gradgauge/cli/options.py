"""Options that several commands take."""

import ast
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from gradgauge.cases import Filters
from gradgauge.errors import UsageError

Quick = Annotated[
    bool, typer.Option("--quick", help="Only the small workloads, in float32 on one thread.")
]
Out = Annotated[
    Path, typer.Option(help="The folder for the report. An earlier one in it is replaced.")
]
Shard = Annotated[
    str | None, typer.Option(metavar="I/N", help="Only the I-th of N shares of the cases, from 1.")
]
Timeout = Annotated[
    float, typer.Option(min=1, help="Seconds without progress after which a case counts as hung.")
]
Names = list[str] | None


def _filter(description: str) -> Any:
    return typer.Option(
        help=description, metavar="NAME", rich_help_panel="Filters, each repeatable"
    )


def _own(metavar: str, description: str) -> Any:
    return typer.Option(
        help=description, metavar=metavar, rich_help_panel="Your own code and inputs"
    )


@dataclass(frozen=True)
class Selection:
    """What to measure. Each field is an option."""

    routine: Annotated[Names, _filter("A routine's name, or a pattern like 'topk*'.")] = None
    variant: Annotated[Names, _filter("A variant's name or pattern.")] = None
    workload: Annotated[Names, _filter("A workload's name or pattern.")] = None
    dtype: Annotated[Names, _filter("float32, bfloat16, float16 or float64.")] = None
    device: Annotated[
        Names, _filter("cpu (the default), npu, npu:N, cuda, cuda:N or npu-standin.")
    ] = None
    threads: Annotated[Names, _filter("A number of threads, or 'all'.")] = None
    optimizer: Annotated[
        str | None, _own("MODULE:NAME", "An optimizer, in place of the suite.")
    ] = None
    function: Annotated[str | None, _own("MODULE:NAME", "A function; it needs --inputs.")] = None
    against: Annotated[
        str | None, _own("MODULE:NAME", "A trusted one: in float64 the oracle, and also the peer.")
    ] = None
    inputs: Annotated[
        Path | None,
        _own("FILE", "Captured tensors: .safetensors, .npz or .pt. Also for one --routine."),
    ] = None
    option: Annotated[Names, _own("NAME=VALUE", "A keyword argument for both. Repeatable.")] = None
    subject_option: Annotated[Names, _own("NAME=VALUE", "One for yours alone.")] = None
    against_option: Annotated[Names, _own("NAME=VALUE", "One for the trusted one alone.")] = None

    def filters(self, *, quick: bool = False, hard: bool = False) -> Filters:
        names = self.routine, self.variant, self.workload, self.dtype, self.device, self.threads
        routines, variants, workloads, dtypes, devices, threads = (given or () for given in names)
        return Filters(routines, variants, workloads, dtypes, devices, threads, quick, hard)

    def own_flags(self) -> list[str]:
        """Those that a command needs in order to measure the same code on the same inputs."""
        names = [field.name for field in fields(self)]
        return [
            f"--{name.replace('_', '-')}={value}"
            for name in names[names.index("optimizer") :]
            for given in [getattr(self, name)]
            for value in (given if isinstance(given, list) else [given] * (given is not None))
        ]


def with_selection(command: Callable[..., None]) -> Callable[..., None]:
    """Turns the command's parameter `selection` into an option for each of its fields."""
    shared = inspect.signature(Selection).parameters

    @wraps(command)
    def gathering(**given: Any) -> None:
        command(selection=Selection(**{name: given.pop(name) for name in shared}), **given)

    own = [
        each for name, each in inspect.signature(command).parameters.items() if name != "selection"
    ]
    parameters = [*own, *shared.values()]
    vars(gathering)["__signature__"] = inspect.Signature(parameters)
    gathering.__annotations__ = {each.name: each.annotation for each in parameters}
    return gathering


def keyword_arguments(texts: Names) -> dict[str, Any]:
    """Values are Python literals, or else text."""
    arguments = {}
    for text in texts or ():
        name, equals, value = (part.strip() for part in text.partition("="))
        if not (name.isidentifier() and equals and value):
            raise UsageError(f"an option is written NAME=VALUE, such as lr=1e-3; got {text!r}")
        # As text, "false" would count as true.
        literal = {"true": "True", "false": "False", "inf": "1e999"}.get(value.lower(), value)
        try:
            arguments[name] = ast.literal_eval(literal)
        except (ValueError, SyntaxError):
            arguments[name] = value
    return arguments
