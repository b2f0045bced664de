"""A run's cases, arranged and worded for the terminal and the page alike."""

import math
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import pandas as pd

from gradgauge.metrics.definitions import METRICS
from gradgauge.reports.ratios import Ratio, spread
from gradgauge.results.tables import JOB, PLACE

FILTERS = ("routine", "variant", "device", "dtype")


def worded(cases: pd.DataFrame) -> pd.DataFrame:
    """Return the cases with their figures formatted as text."""
    times = list(zip(cases.time, cases.low, cases.high, strict=True))
    texts = {
        name: ["" if math.isnan(value) else metric.format(value) for value in cases[name]]
        for name, metric in METRICS.items()
    }
    reference = (cases.role == "reference") & cases.status.isin(["ok", "unchecked"])
    rivals = against_peers(cases)
    return cases.assign(
        **texts,
        interval=[spread(*each) if each[0] > 0 else "" for each in times],
        speed=[str(rivals[index][1]) if index in rivals else "" for index in cases.index],
        label=list(map(setting_label, cases.itertuples())),
        verdict=cases.status.mask(reference, "reference"),
    )


def against_peers(cases: pd.DataFrame) -> dict[Any, tuple[Any, Ratio]]:
    """By index: the fastest peer in the case's own rounds, and its times over the case's.

    A reference does another job, so it is no one's rival.
    """
    timed = list(cases[(cases.time > 0) & (cases.role != "reference")].itertuples())
    setting = attrgetter(*JOB, *PLACE, "flags", "date")
    slowest_first = sorted(timed, key=attrgetter("time"), reverse=True)
    fastest = {setting(case): case for case in slowest_first if case.role == "peer"}
    return {
        case.Index: (peer, Ratio(1.0) if peer is case else Ratio.paired(peer, case))
        for case in timed
        if (peer := fastest.get(setting(case)))
    }


def setting_label(case: Any) -> str:
    device = [case.device] * (case.device != "cpu")
    threads = [f"{case.threads} threads"] * (int(case.threads) > 1)
    return ", ".join(filter(None, [case.workload, case.dtype, *device, *threads]))


def device_notes(cases: pd.DataFrame) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield each note on fall-backs and switches, after the cases that it concerns."""
    columns = ["routine", "variant", "device", "fallbacks"]
    for _, own in cases[cases.fallbacks != ""].groupby(columns, sort=False):
        case = own.iloc[0]
        real = case.device != "npu-standin"
        happened = "ran on the CPU" if real else "not in torch-npu's kernel table"
        names = str(case.fallbacks).replace(" ", ", ")
        yield scope(own), f"{case.routine}, {case.variant}, {case.device}: {happened}: {names}"
    # A subject can turn on TF32 or HF32 for itself, and for those that share its worker.
    for (device, machine), own in cases[cases.switches != ""].groupby(["device", "machine"]):
        if len(kinds := own.groupby("switches", sort=False).variant.unique()) > 1:
            shared = set.intersection(*(set(str(text).split(", ")) for text in kinds.index))
            for text, variants in kinds.items():
                differing = ", ".join(x for x in str(text).split(", ") if x not in shared)
                note = f"{device} on {machine} had {differing} in cases of: {', '.join(variants)}"
                yield scope(own[own.switches == text]), note


def scope(cases: pd.DataFrame) -> dict[str, Any]:
    """Return the values of a page's filters that these cases have."""
    return {name: list(cases[name].unique()) for name in FILTERS}


def tally(cases: pd.DataFrame) -> str:
    sentences = []
    for role in ("subject", "peer"):
        status = cases.status.mask(cases.known != "", "known to fail")
        if len(counts := status[cases.role == role].value_counts()):
            listed = ", ".join(f"{count} {status}" for status, count in counts.items())
            sentences.append(f"{role.capitalize()}s: {listed}.")
    return " ".join(sentences)
