"""Every metric: its name, its unit, how to measure and print it, and when it has regressed."""

import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from gradgauge.core.tensors import storage_bytes
from gradgauge.declarations.thresholds import Thresholds
from gradgauge.devices import Device
from gradgauge.devices.base import Accelerator, interprets_triton
from gradgauge.metrics import bandwidth, figures, memory, timing, tracing
from gradgauge.numerics.checks import Check
from gradgauge.subjects.driver import Prepared


@dataclass
class Reading:
    """One metric's value in one case."""

    value: float
    unit: str = ""
    # Readings with different versions were not measured alike.
    version: str = ""
    # For time: the median's 95% interval, and the seconds for each call in every sample.
    low: float | None = None
    high: float | None = None
    samples: list[float] | None = None
    calls_per_sample: int | None = None


@dataclass
class Observations:
    """What the engine has seen of one variant. The metrics are read from this."""

    device: Device
    prepared: Prepared | None = None
    first_call: float | None = None
    held: int = 0  # The bytes that preparing and the first call have left allocated.
    counts: tracing.Counts | None = None
    timer: timing.Timer | None = None
    stream: timing.Timer | None = None  # Of streaming memory, in turns with `timer`.
    passes: dict[str, timing.Timer] = field(default_factory=dict)  # By their metrics' names.
    traffic: int = 0
    checks: list[Check] = field(default_factory=list)


@dataclass(frozen=True)
class Metric:
    name: str
    unit: str
    format: Callable[[float], str]
    # The phase of the engine that it needs, and how to read it afterwards. None means no value.
    phase: Literal["first call", "retention", "cold timing", "timing", "accuracy"] | None = None
    measure: Callable[[Any], Reading | float | None] = lambda seen: None
    # For a metric that repeats exactly: the most that it may rise to from a value.
    ceiling: Callable[[Thresholds, Any], Any] | None = None
    # Whether it means anything on a device.
    applies: Callable[[type[Device]], bool] = lambda device: True


def _median(timer: timing.Timer | None) -> Reading | None:
    if timer is None:
        return None
    median, low, high = timing.median_interval(timer.samples)
    return Reading(median, low=low, high=high, samples=timer.samples, calls_per_sample=timer.calls)


def _time(seen: Observations) -> Reading | None:
    return _median(seen.timer)


def _pass(name: str) -> Metric:
    """The time of one pass of a function, which only a sweep measures."""
    return Metric(
        name, "s", figures.seconds, "timing", lambda seen: _median(seen.passes.get(name)),
        applies=_timed,
    )  # fmt: skip


def _device_time(seen: Observations) -> Reading | None:
    if seen.timer is None:
        return None
    median, low, high = timing.median_interval(samples := seen.timer.cold_samples())
    return Reading(median, low=low, high=high, samples=samples, calls_per_sample=1)


def _bandwidth(seen: Observations) -> float | None:
    stream, size = seen.stream, bandwidth.streamed_bytes(seen.device)
    return size / statistics.median(stream.samples) if stream else None


def _bandwidth_share(seen: Observations) -> float | None:
    limit, time = _bandwidth(seen), _time(seen)
    return seen.traffic / time.value / limit if limit and time else None


def relative_error(checks: Iterable[Check]) -> float | None:
    """Return the largest error among the checks, or None if none of them measured one."""
    return max((check.error for check in checks if check.error is not None), default=None)


def _bound_used(seen: Observations) -> float | None:
    checks = seen.checks
    measured = any(check.error is not None or not check.passed for check in checks)
    if measured or all(check.status == "ok" or check.optional for check in checks):
        return max((check.bound_used for check in checks), default=None)
    return None


def _figure(name: str) -> Callable[[Observations], float | None]:
    return lambda seen: next(
        (c.figures[name] for c in seen.checks if c.figures and name in c.figures), None
    )


def _timed(device: type[Device]) -> bool:
    return device.timed and not interprets_triton()


def _counts_memory(device: type[Device]) -> bool:
    return device.counts_memory


def _accelerator(device: type[Device]) -> bool:
    return device is not Device


def _state(seen: Observations) -> int | None:
    state = seen.prepared and seen.prepared.state
    return storage_bytes(*state()) if state else None


def _memory_ceiling(limits: Thresholds, before: Any) -> Any:
    return before + limits.memory


GROWTH_CALLS = 1000  # `memory_growth` is for this many calls.
# Neither repeats as exactly as tensor bytes do. A process's size follows its allocator, for which
# asv allows 10%. Python's peak follows the moments at which garbage is collected.
_PROCESS_GROWTH, _PYTHON_GROWTH = 1.1, 1.02
# The gate's further cases are tiny, so their state is judged as if they had ResNet-50's weights.
# Half a byte for each weight is the smallest buffer that a quantised optimizer keeps.
_MODEL_SIZE, _SMALLEST_BUFFER = 25_557_032, 0.49
_WHOLE = "{:,.0f}".format
# fmt: off
METRICS = {metric.name: metric for metric in (
    Metric("time", "s", figures.seconds, "timing", _time, applies=_timed),
    Metric(
        "device_time", "s", figures.seconds, "cold timing", _device_time,
        applies=lambda device: issubclass(device, Accelerator) and _timed(device),
    ),
    Metric(
        "mean_time", "s", figures.seconds, "timing", lambda seen: seen.timer and seen.timer.mean(),
        applies=_timed,
    ),
    Metric(
        "first_call_time", "s", figures.seconds, "first call", lambda seen: seen.first_call,
        applies=_timed,
    ),
    Metric(
        "peak_memory", "bytes", figures.size, "first call",
        lambda seen: memory.true_peak(seen.prepared, seen.device), _memory_ceiling,
        _counts_memory,
    ),
    Metric("state_memory", "bytes", figures.size, "first call", _state, _memory_ceiling),
    Metric(
        "retained_memory", "bytes", figures.size, "retention",
        lambda seen: max(seen.held - (_state(seen) or 0), 0), _memory_ceiling,
        _counts_memory,
    ),
    Metric(
        "memory_growth", "bytes", figures.size, "retention",
        lambda seen: GROWTH_CALLS * memory.growth(seen.prepared, seen.device), _memory_ceiling,
        _counts_memory,
    ),
    Metric(
        "operations", "count", _WHOLE, "first call", lambda seen: seen.counts.operations,
        lambda limits, before: before * (1 + limits.operations), _accelerator,
    ),
    Metric(
        "host_syncs", "count", _WHOLE, "first call", lambda seen: seen.counts.host_syncs,
        lambda limits, before: before + limits.host_syncs, _accelerator,
    ),
    Metric(
        "error", "relative", figures.error, "accuracy", lambda seen: relative_error(seen.checks),
        lambda limits, before: before * limits.error,
    ),
    Metric("bound_used", "ratio", figures.count, "accuracy", _bound_used),
    Metric(
        "bandwidth", "bytes/s", lambda value: f"{figures.size(value)}/s", "timing", _bandwidth,
        applies=_timed,
    ),
    Metric("bandwidth_share", "ratio", "{:.0%}".format, "timing", _bandwidth_share, applies=_timed),
    Metric("update_bias", "ratio", "{:z.1%}".format, "accuracy", _figure("update_bias")),
    Metric("update_lost", "ratio", "{:z.1%}".format, "accuracy", _figure("update_lost")),
    _pass("forward_time"),
    _pass("backward_time"),
    Metric(
        "process_memory", "bytes", figures.size, "first call", lambda seen: seen.first_call,
        lambda limits, before: before * _PROCESS_GROWTH + limits.memory,
    ),
    Metric(
        "python_memory", "bytes", figures.size, "first call",
        lambda seen: memory.python_peak(seen.prepared),
        lambda limits, before: before * _PYTHON_GROWTH + limits.memory,
    ),
    Metric(
        "tracked", "", "{:.4g}".format, "first call",
        lambda seen: Reading(seen.first_call, seen.prepared.unit),
    ),
    Metric(
        "state_per_weight", "bytes", figures.size,
        ceiling=lambda limits, before: before + max(limits.memory / _MODEL_SIZE, _SMALLEST_BUFFER),
    ),
    Metric("inputs_tried", "count", _WHOLE),
    Metric("relative_time", "ratio", figures.count),  # asv's, over a fixed variant's time.
)}
# fmt: on
ACCURACY = ("error", "bound_used", "update_bias", "update_lost")
# Only the gate takes these, since they need a profiler on the first call.
RETENTION = tuple(name for name, metric in METRICS.items() if metric.phase == "retention")
_OF_ASV = ("process_memory", "python_memory", "tracked")  # Some of its benchmarks ask for them.
USUAL = tuple(name for name in METRICS if name not in (*RETENTION, *_OF_ASV))
UNTIMED = tuple(name for name in USUAL if "timing" not in str(METRICS[name].phase))
_BY_UNIT = {
    METRICS[name].unit: METRICS[name].format
    for name in ("time", "peak_memory", "error", "bound_used", "bandwidth")
}


def in_unit(value: float, unit: str) -> str:
    """Format a value in its unit. The figure may be another project's, and no metric of ours."""
    return _BY_UNIT.get(unit, "{:.4g}".format)(value) if value else "0"


TO_BASE = "_to_base"  # Ends the name of a ratio between a commit and its base.


def label(metric: str, unit: str) -> str:
    if metric == "tracked":  # Another project's own figure.
        return unit or "value"
    if metric.endswith(TO_BASE):
        return f"{label(metric.removesuffix(TO_BASE), '')} over its base's"
    return "relative error" if metric == "error" else metric.replace("_", " ")
