"""What is known about one case, as an object and as plain data."""

import os
import platform
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from gradgauge.cases import Setting, is_named
from gradgauge.core.errors import Unavailable, describe, locate
from gradgauge.declarations.variant import Role
from gradgauge.metrics.definitions import METRICS, Reading, relative_error
from gradgauge.numerics.checks import Check, Limit

Status = Literal["ok", "failed", "error", "unchecked", "unavailable"]
# Where a case ended before the variant's own call could be judged.
Stage = Literal["suite", "workload", "oracle", "import"]
_BLAME = {
    "suite": "the declarations do not load: ",
    "workload": "in the workload or the oracle: ",
    "oracle": "the oracle raises ",
    "import": "does not import: ",
}
_STORED_NAMES = {"saved_case": "specimen"}


@dataclass
class Result:
    setting: Setting
    variant: str
    role: Role
    status: Status = "unchecked"
    reason: str = "accuracy was not measured"
    metrics: dict[str, Reading] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)
    seed: int = 0
    stage: Stage | None = None
    exception: str | None = None  # Its class.
    location: str | None = None  # Its file and line in the user's code.
    saved_case: str | None = None  # The file that holds the inputs, if no workload makes them.
    # In the gate: the files that the worker had imported from its tree, with their digests.
    imported: dict[str, str] | None = None
    outputs: str | None = None  # In the gate: a digest of all that it computed.
    # In the gate: the user's files whose code ran. Those of its tree have relative paths.
    executed: list[str] | None = None
    # The operations that ran on the CPU instead of the device, or on the stand-in would have.
    fallbacks: list[str] | None = None
    flags: list[str] | None = None  # Those that brought the user's own code or inputs.
    inputs: dict[str, Any] | None = None  # Their `elements`, `options` and `checksum`.
    extreme: bool | None = None  # Whether few real inputs have such values.
    size: Sequence[Any] | None = None  # In a sweep, the name and the value of the size.
    hint: str | None = None  # A likely reason for a failure.
    known: str | None = None  # The project's reason, if it has listed this failure.
    # In a merged run or a cluster's, the index of the environment that measured it.
    shard: int | None = None
    host: str | None = field(default_factory=lambda: host_name())
    card: str | None = None  # Such as "npu:3".
    switches: dict[str, Any] | None = None  # The card's, in the worker, after the variant had run.
    # In an audit: where the call was made, under the names of the columns in `tables.Case`.
    site: dict[str, Any] | None = None

    @property
    def key(self) -> tuple[Setting, int, str]:
        return self.setting, self.seed, self.variant

    @property
    def measurable(self) -> bool:
        return self.status not in ("error", "unavailable")

    @property
    def checked(self) -> bool:
        return self.status in ("ok", "failed")

    @property
    def blames_the_setup(self) -> bool:
        """Whether the suite, the workload or the oracle broke, and not the variant."""
        return self.status != "unavailable" and self.stage in ("suite", "workload", "oracle")

    @property
    def fails_the_run(self) -> bool:
        wrong = self.status in ("failed", "error") and not self.blames_the_setup
        return self.role == "subject" and wrong and not self.known

    @property
    def decisive_check(self) -> Check | None:
        """The check that keeps the case from being `ok`."""
        # Checks come in the order value, gradients, the rest; the first is nearest the cause.
        failed = [check for check in self.checks if not check.passed]
        unchecked = [c for c in self.checks if c.status == "unchecked" and not c.optional]
        return next(iter([check for check in failed if check.gross] + failed + unchecked), None)

    @property
    def causes(self) -> list[Check]:
        """The failed checks that are no mere consequence of another."""
        failed = [check for check in self.checks if not check.passed]
        chain = [check for check in failed if not check.independent]
        first = ([check for check in chain if check.gross] + chain)[:1]
        return first + [check for check in failed if check.independent]

    @property
    def noise_floor(self) -> float:
        return max((check.noise_floor for check in self.checks), default=0.0)

    def record(self, metric: str, value: Reading | float) -> Reading:
        reading = self.metrics[metric] = value if isinstance(value, Reading) else Reading(value)
        reading.unit = reading.unit or METRICS[metric].unit
        return reading

    def judge(self, checks: list[Check]) -> None:
        self.checks = checks
        check = self.decisive_check
        self.status, self.reason = (check.status, str(check)) if check else ("ok", "")

    def abandon(self, cause: BaseException | str, stage: Stage | None = None) -> None:
        """End the case with an exception, or with what became of its worker."""
        if isinstance(cause, Unavailable):
            self.status, self.reason, self.stage = "unavailable", str(cause), None
            return
        if isinstance(cause, BaseException):
            self.exception, self.location = type(cause).__name__, locate(cause) or None
            cause = describe(cause)
        self.status = "unchecked" if stage == "oracle" else "error"
        self.stage, self.reason = stage, _BLAME.get(stage or "", "") + cause


def host_name() -> str:
    return os.environ.get("GRADGAUGE_MACHINE") or platform.node()


def why_not_vouched(results: Iterable[Result], partly_run: Iterable[object] = ()) -> str:
    """Why these results, in which no subject failed, are still no pass. Empty if they are one.

    `partly_run` holds the (routine, variant) pairs that have further cases in other shards.
    """
    results, subjects = list(results), dict[object, list[Result]]()
    for result in results:
        if result.blames_the_setup and not result.known:
            place = f" (at {result.location})" if result.location else ""
            return f"{result.setting} could not be checked: {result.reason}{place}"
        if result.role == "subject":
            subjects.setdefault((result.setting.routine, result.variant), []).append(result)
    if not any(result.measurable or result.known for result in results):
        return f"no case could be measured: {results[0].reason}"
    elsewhere = set(partly_run) if any(result.checked for result in results) else set()
    for name, (first, *others) in subjects.items():
        if name not in elsewhere and not any(r.checked or r.known for r in (first, *others)):
            return (
                f"no case of {first.setting.routine}, {first.variant} was checked: {first.reason}"
            )
    return ""


def unused_skips(patterns: Iterable[str], results: Iterable[Result]) -> list[str]:
    names = {
        name for r in results for name in (r.setting.workload, *(c.quantity for c in r.checks))
    }
    parts = (part for pattern in patterns for part in pattern.split(","))
    return [part for part in parts if not any(is_named(name, part, whole=False) for name in names)]


def encode(result: Result) -> dict[str, Any]:
    case = {_STORED_NAMES.get(name, name): value for name, value in _plain(Result, result).items()}
    case["metrics"] = {name: _plain(Reading, each) for name, each in result.metrics.items()}
    case["checks"] = list(map(encode_check, result.checks))
    return {**vars(case.pop("setting")), **case}


def decode(case: dict[str, Any]) -> Result:
    parts = {
        "setting": build(Setting, case),
        "status": case["status"],
        "host": case.get("host"),
        "metrics": {name: build(Reading, each) for name, each in case["metrics"].items()},
        "checks": list(map(decode_check, case["checks"])),
    }
    result: Result = build(
        Result, case | parts | {n: case.get(o) for n, o in _STORED_NAMES.items()}
    )
    # Up to 0.2.0, a check without an error was stored with its share of the bound in its place.
    if result.checks and "error" in result.metrics:
        if (error := relative_error(result.checks)) is None:
            del result.metrics["error"]
        else:
            result.metrics["error"].value = error
    return result


def encode_check(check: Check) -> dict[str, Any]:
    limit = {"limit": vars(check.limit)} if check.limit else {}
    return _plain(Check, check) | {"status": check.status} | limit


def decode_check(stored: dict[str, Any]) -> Check:
    limit = stored.get("limit") and build(Limit, stored["limit"])
    check: Check = build(Check, stored | {"limit": limit})
    return check


def build(record: Any, stored: dict[str, Any]) -> Any:
    # Keys may be added without a new format version, so pass over the unknown ones.
    return record(**{key.name: stored[key.name] for key in fields(record) if key.name in stored})


def _plain(record: Any, value: object) -> dict[str, Any]:
    items = ((key.name, getattr(value, key.name)) for key in fields(record))
    return {name: item for name, item in items if item is not None and item is not False}
