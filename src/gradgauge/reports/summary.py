"""A run's cases, arranged and worded for the terminal and the page alike."""

import math
from collections.abc import Iterator
from typing import Any

import pandas as pd

from gradgauge.devices import is_timed
from gradgauge.metrics import figures
from gradgauge.metrics.definitions import METRICS

SETTING = ["routine", "workload", "dtype", "device", "threads"]


def worded(cases: pd.DataFrame) -> pd.DataFrame:
    """The cases with their figures as text. `seconds` keeps the time as a number."""
    peers = cases.time.where(cases.role == "peer")
    speed = peers.groupby([cases[name] for name in SETTING]).transform("min") / cases.time
    reach = (cases.high - cases.time).combine(cases.time - cases.low, max) / cases.time
    columns = {name: (cases[name], metric.format) for name, metric in METRICS.items()}
    columns |= {"speed": (speed, figures.times), "interval": (reach, "±{:.0%}".format)}
    texts = {
        name: ["" if math.isnan(value) else wording(value) for value in values]
        for name, (values, wording) in columns.items()
    }
    reference = (cases.role == "reference") & cases.status.isin(["ok", "unchecked"])
    return cases.assign(
        **texts,
        seconds=cases.time,
        label=list(map(setting_label, cases.itertuples())),
        verdict=cases.status.mask(reference, "reference"),
    )


def standings(lines: pd.DataFrame) -> Iterator[tuple[Any, Any]]:
    """The fastest subject and peer, in the first setting of each workload and device."""
    for _, alike in lines[lines.seconds > 0].groupby(["workload", "device"], sort=False):
        first = alike[alike.label == alike.label.iloc[0]].sort_values("seconds")
        ours, theirs = (first[first.role == role].itertuples() for role in ("subject", "peer"))
        if subject := next(ours, None):
            yield subject, next(theirs, None)


def setting_label(case: Any) -> str:
    device = [case.device] * (case.device != "cpu")
    threads = [f"{case.threads} threads"] * (int(case.threads) > 1)
    return ", ".join([case.workload, case.dtype, *device, *threads])


def device_notes(cases: pd.DataFrame) -> Iterator[str]:
    columns = ["routine", "variant", "device", "fallbacks"]
    for case in cases[cases.fallbacks != ""][columns].drop_duplicates().itertuples():
        real = is_timed(str(case.device))
        happened = "ran on the CPU" if real else "not in torch-npu's kernel table"
        names = str(case.fallbacks).replace(" ", ", ")
        yield f"{case.routine}, {case.variant}, {case.device}: {happened}: {names}"
    # A subject can turn on TF32 or HF32 for itself, and for those that share its worker.
    for (device, machine), own in cases[cases.switches != ""].groupby(["device", "machine"]):
        if len(kinds := own.groupby("switches", sort=False).variant.unique()) > 1:
            shared = set.intersection(*(set(str(text).split(", ")) for text in kinds.index))
            for text, variants in kinds.items():
                differing = ", ".join(x for x in str(text).split(", ") if x not in shared)
                yield f"{device} on {machine} had {differing} in cases of: {', '.join(variants)}"


def tally(cases: pd.DataFrame) -> str:
    sentences = []
    for role in ("subject", "peer"):
        status = cases.status.mask(cases.known != "", "known to fail")
        if len(counts := status[cases.role == role].value_counts()):
            listed = ", ".join(f"{count} {status}" for status, count in counts.items())
            sentences.append(f"{role.capitalize()}s: {listed}.")
    return " ".join(sentences)
