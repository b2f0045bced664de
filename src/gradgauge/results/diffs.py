"""The outcome of comparing two recorded training runs, and its file."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from gradgauge.core.files import decoding
from gradgauge.results.health import Health

FORMAT, FORMAT_VERSION, FILE_NAME = "gradgauge-diff", 1, "diff.json"
Verdict = Literal["same", "different", "inaccurate", "unknown"]
Stage = Literal[
    "initial weights", "weights", "batch", "module output", "buffer", "loss", "gradient",
    "clipping or scaling", "rate", "update",
]  # fmt: skip


def share(value: float) -> str:
    """Format a relative difference."""
    return f"{float(f'{100 * value:.2g}'):g}%" if 1e-4 <= value < 10 else f"{value:.2g}"


@dataclass(frozen=True)
class Parting:
    """The first place at which two runs part.

    Args:
        step: The optimizer step, by the first run's count.
        stage: The part of the step.
        name: The module, parameter or input.
        lines: The source line in each run, or "" where a run has none.
        size: The relative difference there.
        allowed: The relative difference that rounding would explain.
        looks: What the difference looks like, where that is plain.

    >>> Parting(1, "rate", "Net.weight", ("a.py:9", "b.py:9"), 0.5, 1e-6, "").stage
    'rate'
    """

    step: int
    stage: Stage
    name: str
    lines: tuple[str, str]
    size: float
    allowed: float
    looks: str

    @property
    def heading(self) -> str:
        """Its step, stage and name."""
        return f"Step {self.step}, {self.stage}" + f": {self.name}" * (self.stage != "loss")


class Place(NamedTuple):
    """One point that both runs have. All figures are relative to the tensor's size."""

    step: int
    kind: str
    name: str
    line: str
    distance: float  # Between the two twins.
    allowed: float
    error_a: float  # Of the first run, against its own twin.
    error_b: float
    is_first: bool = False


@dataclass(repr=False)
class Diff:
    """What `diff` has found. It prints as the command's verdict does.

    Args:
        names: What the two runs are called.
        verdict: "same" if they differ by no more than rounding explains, "different" if they
            compute different things, "inaccurate" if one computes the same with more error than its
            dtypes explain, and "unknown" if the recordings cannot tell.
        summary: The verdict in a sentence.
        first: The first place at which they part, if there is one.
        error_ratio: How many times the first run's error the second has.
        steps: How many steps were compared.
        notes: What else the reader should know.
        health: What each run shows by itself.
        places: Every point that was compared.
        environment: Where and when the comparison was made.

    >>> Diff(("a", "b"), "different").status
    1
    """

    names: tuple[str, str]
    verdict: Verdict = "unknown"
    summary: str = ""
    first: Parting | None = None
    error_ratio: float = 1.0
    steps: int = 0
    notes: list[str] = field(default_factory=list)
    health: tuple[Health, ...] = ()
    places: list[Place] = field(default_factory=list)
    environment: dict[str, Any] = field(default_factory=dict)

    @property
    def status(self) -> int:
        """The exit status of `gradgauge diff`."""
        return {"same": 0, "unknown": 2}.get(self.verdict, 1)

    @property
    def passed(self) -> bool:
        """Whether the runs differ by no more than rounding explains."""
        return self.verdict == "same"

    def details(self) -> list[str]:
        """Return the lines that describe the first parting, if there is one."""
        if (first := self.first) is None:
            return []
        lines = [f"at {x} in {name}" for name, x in zip(self.names, first.lines, strict=True) if x]
        lines = [f"at {first.lines[0]}"] if lines and len(set(first.lines)) == 1 else lines
        what = "an error" if self.verdict == "inaccurate" else "a difference"
        size = f"{what} of {share(first.size)}, where rounding explains {share(first.allowed)}"
        return [*lines, *[size] * bool(first.allowed), *[first.looks] * bool(first.looks)]

    def __repr__(self) -> str:
        found = [self.first.heading, *self.details()] if self.first else []
        return "\n".join([self.summary, "\n  ".join(found)]).strip()

    def to_json(self) -> str:
        document = {"format": FORMAT, "format_version": FORMAT_VERSION} | asdict(self)
        return json.dumps(document, allow_nan=False) + "\n"


def decoded(file: Path, stored: Any) -> Diff:
    with decoding(file, stored, FORMAT, FORMAT_VERSION) as document:
        given = {name: x for name, x in document.items() if not name.startswith("format")}
        first = given["first"] and given["first"] | {"lines": tuple(given["first"]["lines"])}
        given |= {"names": tuple(given["names"]), "first": first and Parting(**first)}
        given["health"] = tuple(Health(**each) for each in given["health"])
        given["places"] = [Place(*each) for each in given["places"]]
        return Diff(**given)
