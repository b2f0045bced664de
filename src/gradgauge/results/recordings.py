"""A recording of a training run, and its file.

A recording holds no tensor. For each watched step it has a list of points, in the order in which
training reached them. A point sums one tensor up in a few numbers, which are those of the run's
float64 twin, and says how far the real run was from its twin there.
"""

import base64
import json
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import MISSING, asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

from gradgauge.core.errors import UsageError
from gradgauge.core.files import decoding, read_json, write_atomically
from gradgauge.numerics.checks import WORST, capped
from gradgauge.numerics.formats import UNIT_ROUNDOFFS
from gradgauge.results.folder import claimed
from gradgauge.results.health import Health

FORMAT, FORMAT_VERSION, FILE_NAME = "gradgauge-recording", 1, "recording.json"
_UNFINISHED = "unfinished"
_BIT_SETS = ("behind", "nearest")
DIGEST_MODULUS = 1 << 52  # Digests add up, and stay exact in any reader of JSON.
REDRAWN = "a dropout that the backward pass draws anew"

Kind = Literal[
    "weights",  # A parameter when it is first seen.
    "change",  # What was done to it between two steps.
    "batch",  # An input of the outermost module, or the labels of a loss.
    "draw",  # Random numbers.
    "output",  # What goes into a module or comes out of it.
    "buffer",  # A buffer that the first step's forward passes have changed.
    "loss",
    "flow",  # The gradient of an `output`.
    "gradient",  # A parameter's, after the last backward pass.
    "clipping",  # The factor by which `clip_grad_norm_` has multiplied it.
    "applied",  # The gradient as the optimizer gets it.
    "rate",
    "update",
]
Key = tuple[Kind, str]


@dataclass(frozen=True)
class Point:
    """One tensor of one step. Those of micro-batches and of ranks add up to one point.

    Args:
        kind: Its place in training.
        name: The module, parameter or input.
        line: The source line that made it.
        values: The twin's summary. For an activation it is a sum over rows.
        rows: The number of those rows, of random numbers drawn, or of a parameter's elements.
        live: The same sum, over only the rows that a gradient has reached.
        live_rows: The number of those.
        digest: A hash, for integers and random numbers.
        portions: A hash of the shapes in which random numbers were drawn.
        size: The norm of the twin's tensor.
        error: The norm of the difference between the real tensor and the twin's.
        behind: The points that it was computed from. Bit n stands for the step's n-th point.
        nearest: Those of them that feed it directly, with no other point in between.
        work: The coarsest format that was computed in on the way to it.
        leaf: The coarsest format among the values that the twin had to take as given.
        blur: The relative error that the twin has taken over from the real run.
        why_blurred: Where it did so.
        facts: Further numbers, such as an optimizer's options.
    """

    kind: Kind
    name: str
    line: str = ""
    values: tuple[float, ...] = ()
    rows: int = 0
    live: tuple[float, ...] = ()
    live_rows: int = 0
    digest: int = 0
    portions: int = 0
    size: float = 0.0
    error: float = 0.0
    behind: int = 0
    nearest: int = 0
    work: str = "float32"
    leaf: str = "float32"
    blur: float = 0.0
    why_blurred: str = ""
    facts: dict[str, float] = field(default_factory=dict)

    @property
    def key(self) -> Key:
        return self.kind, self.name

    def plus(self, other: "Point") -> "Point":
        """Return the point of both tensors together, as if they were parts of one batch."""
        return replace(
            max(self, other, key=lambda point: point.blur),
            values=_added(self.values, other.values),
            rows=self.rows + other.rows,
            live=_added(self.live, other.live),
            live_rows=self.live_rows + other.live_rows,
            digest=(self.digest + other.digest) % DIGEST_MODULUS,
            portions=(self.portions + other.portions) % DIGEST_MODULUS,
            size=math.hypot(self.size, other.size),
            error=math.hypot(self.error, other.error),
            behind=self.behind | other.behind,
            nearest=self.nearest | other.nearest,
            work=max(self.work, other.work, key=UNIT_ROUNDOFFS.__getitem__),
            leaf=max(self.leaf, other.leaf, key=UNIT_ROUNDOFFS.__getitem__),
        )

    def times(self, factor: float) -> "Point":
        values = tuple(factor * value for value in self.values)
        return replace(self, values=values, size=factor * self.size, error=factor * self.error)


@dataclass
class Step:
    """The points from one optimizer step to the next.

    Args:
        number: The optimizer's count, from 1.
        scale: The factor above 1, if any, by which the loss was multiplied last.
        kinks: Whether the step has a function with a kink or a jump, such as ReLU.
        flipped: Whether rounding has put the real run on the other side of one than its twin.
        skipped: Whether GradScaler has found an overflow, and dropped a batch.
    """

    number: int = 0
    scale: float = 1.0
    kinks: bool = False
    flipped: bool = False
    skipped: bool = False
    points: dict[Key, Point] = field(default_factory=dict)

    def add(self, point: Point) -> None:
        earlier = self.points.get(point.key)
        self.points[point.key] = earlier.plus(point) if earlier else point

    def of(self, *kinds: Kind) -> list[Point]:
        return [point for point in self.points.values() if point.kind in kinds]


@dataclass
class Stored:
    """A whole recording. `doubt` says why it cannot be compared, if it cannot."""

    steps: list[Step] = field(default_factory=list)
    health: Health = field(default_factory=Health)
    environment: dict[str, Any] = field(default_factory=dict)
    ranks: int = 1
    notes: list[str] = field(default_factory=list)
    doubt: str = ""
    complete: bool = True

    def to_json(self) -> str:
        steps = [
            vars(step)
            | {"scale": capped(step.scale), "points": list(map(_encoded, step.points.values()))}
            for step in self.steps
        ]
        document = {"format": FORMAT, "format_version": FORMAT_VERSION} | vars(self)
        document |= {"steps": steps, "health": asdict(self.health)}
        return json.dumps(document, allow_nan=False, separators=(",", ":")) + "\n"


_Part = TypeVar("_Part", Point, Step, Health, Stored)


@contextmanager
def recording_into(folder: Path) -> Iterator[None]:
    """Claim the folder, and mark it as unfinished until `save` has written to it."""
    with claimed(folder, [FILE_NAME], FORMAT, FORMAT_VERSION):
        (folder / f".{_UNFINISHED}").touch()
        yield


def save(recording: Stored, folder: Path) -> None:
    # The sketch of a small gradient tells something of the data, so only the owner may read it.
    write_atomically(folder / FILE_NAME, recording.to_json(), 0o600)
    (folder / f".{_UNFINISHED}").unlink(missing_ok=True)


def read(path: Path) -> list[Stored]:
    """Return the recording of each rank, from a folder or from one file."""
    if path.is_file():
        return [read_file(path)]
    if not (path / "rank0").is_dir():
        return [_read_folder(path)]
    if (path / FILE_NAME).exists():
        raise UsageError(
            f"{path} holds recordings both of one process and of several ranks. Remove one of them."
        )
    first = _read_folder(path / "rank0")
    return [first, *(_read_folder(path / f"rank{rank}") for rank in range(1, first.ranks))]


def read_file(file: Path) -> Stored:
    with decoding(file, read_json(file), FORMAT, FORMAT_VERSION) as document:
        steps = []
        for each in document["steps"]:
            points = {point.key: point for point in map(_decoded, each["points"])}
            steps.append(_typed(Step, each | {"points": points}))
        given = {name: x for name, x in document.items() if not name.startswith("format")}
        return _typed(Stored, given | {"steps": steps, "health": _typed(Health, given["health"])})


def _read_folder(folder: Path) -> Stored:
    file = folder / FILE_NAME
    if (folder / f".{_UNFINISHED}").exists():
        earlier = f" To use the earlier one that it holds, give {file}." * file.exists()
        raise UsageError(
            f"the recording in {folder} was interrupted, or is still being made. Record it "
            f"again.{earlier}"
        )
    if not file.exists():
        raise UsageError(f"there is no recording in {folder}. `gradgauge record` makes one.")
    return read_file(file)


def _added(first: tuple[float, ...], second: tuple[float, ...]) -> tuple[float, ...]:
    if not (first and second):
        return first or second
    return tuple(x + y for x, y in zip(first, second, strict=True))


def _encoded(point: Point) -> dict[str, Any]:
    usual = Point(point.kind, "")
    given = {name: x for name, x in vars(point).items() if x != getattr(usual, name)}
    for name, x in given.items():
        if isinstance(x, tuple):
            given[name] = base64.b64encode(struct.pack(f"<{len(x)}d", *x)).decode()
        elif isinstance(x, float):
            given[name] = capped(x)
        elif isinstance(x, dict):
            given[name] = {fact: max(capped(number), -WORST) for fact, number in x.items()}
    return {"kind": point.kind} | given | {n: f"{given[n]:x}" for n in _BIT_SETS if n in given}


def _decoded(given: dict[str, Any]) -> Point:
    changed: dict[str, Any] = {n: int(given[n], 16) for n in _BIT_SETS if n in given}
    for name in given.keys() & {"values", "live"}:
        data = base64.b64decode(given[name], validate=True)
        changed[name] = tuple(memoryview(data).cast("d"))
    changed["facts"] = {name: float(x) for name, x in given.get("facts", {}).items()}
    point = _typed(Point, given | changed)
    if point.kind not in get_args(Kind) or not {point.work, point.leaf} <= UNIT_ROUNDOFFS.keys():
        raise ValueError(f"{point.name!r} has an unknown kind or format")
    return point


def _typed(kind: type[_Part], given: dict[str, Any]) -> _Part:
    """Make a dataclass, and raise TypeError if a value is not of the type of its default."""
    for each in (each for each in fields(kind) if each.name in given):
        usual = each.default if each.default_factory is MISSING else each.default_factory()
        wanted = {float: int | float, type(MISSING): str}.get(type(usual), type(usual))
        if not isinstance(given[each.name], wanted):
            raise TypeError(f"{each.name!r} cannot be {given[each.name]!r:.40}")
    return kind(**given)
