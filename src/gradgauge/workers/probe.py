"""Asking a question in a process of its own, because drivers and users' code can crash or hang."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from gradgauge import devices
from gradgauge.devices.base import absent
from gradgauge.errors import UsageError, describe
from gradgauge.workers.process import Channel, Worker, WorkerLost

_TIMEOUT_SECONDS = 180
Answer = TypeVar("Answer")


def in_worker(
    question: Callable[[], Answer], activity: str, *, setup: Callable[[], None] | None = None
) -> Answer:
    """The answer, or a UsageError."""
    with Worker(partial(_answer, question), _TIMEOUT_SECONDS, setup=setup) as worker:
        try:
            answer: Answer | UsageError = worker.receive()
        except WorkerLost as loss:
            raise UsageError(f"{activity} {loss}") from None
    if isinstance(answer, UsageError):
        raise answer
    return answer


def probe(name: str) -> dict[str, Any]:
    """The device's description, or a UsageError that says why it cannot be used."""
    if devices.kind_of(name) == "cpu":
        return {}
    return in_worker(partial(_describe, name), str(absent(name, "its driver")))


def _answer(question: Callable[[], object], channel: Channel) -> None:
    try:
        channel.send(question())
    except UsageError as error:
        channel.send(error)


def _describe(name: str) -> dict[str, Any]:
    try:
        device = devices.open_device(name)
        device.activate()
        return device.description()
    except UsageError:
        raise
    except Exception as error:
        raise absent(name, f"{describe(error)}. Check its driver and toolkit.") from None
