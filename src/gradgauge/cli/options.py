"""Options that several commands take."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

Names = list[str] | None
Quick = Annotated[
    bool, Option("--quick", help="Take only the small workloads, in float32 on one thread.")
]
Out = Annotated[
    Path, Option(help="The folder for the report. An earlier report in it is replaced.")
]
Shard = Annotated[
    str | None, Option(metavar="I/N", help="Take only the I-th of N shares of the cases, from 1.")
]
Resume = Annotated[
    bool, Option("--resume", help="Continue an interrupted run that had the same options.")
]
Timeout = Annotated[
    float, Option(min=1, help="Seconds without progress after which a case counts as hung.")
]
Cards = Annotated[
    str | None,
    Option(metavar="N", help="Spread the cases over this host's first N cards, or 'all' of them."),
]
Ray = Annotated[
    str | None,
    Option(
        metavar="ADDRESS", help="Spread the cases over a running Ray cluster: HOST:PORT or 'auto'."
    ),
]
Pytest = Annotated[
    list[str] | None,
    Option(
        metavar="PATH",
        help="Take only the tests here that use the fixture `benchmark`. Repeatable, also with "
        "pytest's own arguments, as in --pytest=-k --pytest=small.",
    ),
]
Budget = Annotated[
    float | None,
    Option(
        min=0,
        metavar="SECONDS",
        help="When to stop timing the unclear cases, unless they look slower. The default runs "
        "from 40 for one case to 270 for many. With 0, time gets no verdict.",
    ),
]
ScriptPath = Annotated[Path, Argument(help="A Python script that trains, unchanged.")]
ScriptArguments = Annotated[
    Names, Argument(metavar="[ARGS]...", help="The script's own arguments.")
]
Steps = Annotated[
    str, Option(metavar="N", help="Watch the first N optimizer steps, or a range like 100-102.")
]
Known = Annotated[
    Names,
    Option(
        metavar="NAME",
        help="A Function or operation that is inexact on purpose, and whose error is accepted. "
        "Repeatable.",
    ),
]
SaveInputs = Annotated[
    Names,
    Option(
        metavar="MODULE",
        help="Save the real inputs of the module with this path, or of the 'optimizer', for "
        "--inputs. Repeatable.",
    ),
]
Stop = Annotated[bool, Option("--stop", help="End the script after the last watched step.")]
StandIn = Annotated[
    str | None,
    Option(metavar="npu-standin", help="Give the script the stand-in as its device 'npu'."),
]


def _filter(description: str) -> Any:
    return Option(help=description, metavar="NAME", rich_help_panel="Filters, each repeatable")


def _own(metavar: str, description: str) -> Any:
    return Option(help=description, metavar=metavar, rich_help_panel="Your own code and inputs")


_TARGET, _KEYWORD = "MODULE:NAME", "NAME=VALUE"


@dataclass(frozen=True)
class Selection:
    """What to measure. Each field is an option."""

    routine: Annotated[Names, _filter("A routine's name, or a pattern like 'topk*'.")] = None
    variant: Annotated[Names, _filter("An implementation's name, or a pattern.")] = None
    workload: Annotated[Names, _filter("The name of a set of inputs, or a pattern.")] = None
    dtype: Annotated[Names, _filter("Such as float32, bf16, float16 or float8_e5m2.")] = None
    device: Annotated[
        Names, _filter("cpu (the default), npu[:N], cuda[:N], xpu[:N], mps or npu-standin.")
    ] = None
    threads: Annotated[Names, _filter("A number of threads, or 'all'.")] = None
    optimizer: Annotated[
        str | None, _own(_TARGET, "Test this optimizer, or with MODULE:* all of a library's.")
    ] = None
    function: Annotated[
        Names,
        _own(_TARGET, "Test this function or module, or a file in KernelBench's form. Repeatable."),
    ] = None
    against: Annotated[
        str | None,
        _own(_TARGET, "A trusted implementation. Its float64 run gives the right answer."),
    ] = None
    inputs: Annotated[
        str | None,
        _own(
            "FILE",
            "A .safetensors, .npz or .pt file of inputs, which also works with one --routine. Or "
            "MODULE:NAME of a function that takes sizes and makes the inputs.",
        ),
    ] = None
    valid: Annotated[
        str | None,
        _own(_TARGET, "A predicate on the inputs. Variations that it fails are dropped."),
    ] = None
    sweep: Annotated[
        str | None, _own("NAME=SIZES", "Measure at these values of one size, as in rows=256,1024.")
    ] = None
    option: Annotated[
        Names, _own(_KEYWORD, "Keyword argument passed to both implementations. Repeatable.")
    ] = None
    subject_option: Annotated[
        Names, _own(_KEYWORD, "Keyword argument passed only to the implementation under test.")
    ] = None
    against_option: Annotated[
        Names, _own(_KEYWORD, "Keyword argument passed only to the trusted implementation.")
    ] = None
    tolerance: Annotated[
        float | None,
        _own("SHARE", "The relative error that is allowed, in place of what rounding explains."),
    ] = None
    skip: Annotated[
        Names, _own("NAME", "A check or workload to leave out, such as 'second derivative'.")
    ] = None

    def own(self) -> dict[str, Any]:
        """Return the options that were given to bring the user's own code or inputs."""
        names = [field.name for field in fields(self)]
        given = {name: getattr(self, name) for name in names[names.index("optimizer") :]}
        return {name: value for name, value in given.items() if value or value == 0}

    def own_flags(self) -> list[str]:
        """Return the flags with which another command measures the same code on the same inputs."""
        return [
            f"--{name.replace('_', '-')}={value}"
            for name, given in self.own().items()
            for value in (given if isinstance(given, list) else [given])
        ]


def with_selection(command: Callable[..., None]) -> Callable[..., None]:
    """Turn the command's parameter `selection` into an option for each of its fields."""
    shared = inspect.signature(Selection).parameters

    @wraps(command)
    def gathering(**given: Any) -> None:
        command(selection=Selection(**{name: given.pop(name) for name in shared}), **given)

    _, *own = inspect.signature(command).parameters.values()
    parameters = [*own, *shared.values()]
    vars(gathering)["__signature__"] = inspect.Signature(parameters)
    gathering.__annotations__ = {each.name: each.annotation for each in parameters}
    return gathering
