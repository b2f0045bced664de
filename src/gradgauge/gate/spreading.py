"""Spreading a comparison over several cards. Both versions of a case run on the same card."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, as_completed
from dataclasses import replace
from pathlib import Path
from typing import Any

from gradgauge.cases import by_device
from gradgauge.execution import cluster, shipping
from gradgauge.execution.tree import Tree
from gradgauge.gate.changes import Change
from gradgauge.gate.comparison import Gate
from gradgauge.gate.doubts import History


def on_cards(gate: Gate, base: Tree, head: Tree, cards: dict[str, int]) -> list[Change]:
    """Compare on this host, using so many cards of each device."""
    if max(cards.values(), default=1) == 1:
        return gate.compare(base, head)
    changes: list[Change] = []
    for parts in _parts(gate, lambda device: cards.get(device, 1)).values():
        placed = (
            replace(part, environment=replace(part.environment, card=card))
            for card, part in enumerate(parts)
        )
        for done in as_completed([_started(part, base, head) for part in placed]):
            changes += done.result()
    return gate.in_order(changes)


def on_a_cluster(
    gate: Gate, base: Tree, head: Tree, address: str
) -> tuple[list[Change], list[dict[str, Any]]]:
    """Compare on a Ray cluster. Return the changes, and the description of each part's host."""
    history = History.of(gate.project, base, head)
    paths, (source, *trees) = cluster.paths_of(gate.environment.source, base, head)
    # The nodes load the routines themselves, and have no terminal to talk to.
    environment = replace(gate.environment, source=source)
    sent = replace(gate, environment=environment, routines={}, say=lambda message: None)
    with cluster.connected(address, paths) as nodes:
        tasks = [
            cluster.Task(device, _threads(part), _compare_on_a_node, (part, trees, history))
            for device, parts in _parts(sent, nodes.places).items()
            for part in parts
        ]
        answers = []
        for done in filter(None, nodes.run(tasks)):
            answers.append(done)
            gate.say(f"{done.machine['machine']} has finished part {len(answers)} of {len(tasks)}")
    changes = [change for done in answers for change in done.value]
    return gate.in_order(changes), [done.machine for done in answers]


def _parts(gate: Gate, places: Callable[[str], int]) -> dict[str, list[Gate]]:
    """Split the gate by device and place. Only the first part reports removed subjects."""
    timed, further = by_device(gate.groups), by_device(gate.further)
    parts: dict[str, list[Gate]] = {}
    for device in timed | further:
        own, others = timed.get(device, []), further.get(device, [])
        count = min(places(device), max(len(own), 1))
        parts[device] = [
            replace(
                gate,
                groups=own[index::count],
                further=others[index::count],
                reports_removals=gate.reports_removals and not parts and not index,
            )
            for index in range(count)
        ]
    return parts


def _started(part: Gate, base: Tree, head: Tree) -> Future[list[Change]]:
    """Compare in a thread that Ctrl-C does not wait for. The janitor ends its workers."""
    future: Future[list[Change]] = Future()

    def work() -> None:
        try:
            future.set_result(part.compare(base, head))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


def _threads(part: Gate) -> int:
    return max((group.setting.threads for group in part.groups), default=1)


def _compare_on_a_node(part: Gate, trees: Sequence[Tree], history: History) -> list[Change]:
    source = part.environment.source.moved(shipping.unpacked)
    suite, root = (
        x and Path(shipping.unpacked(x)) for x in (part.project.suite, part.project.root)
    )
    part = replace(
        part,
        project=replace(part.project, suite=suite, root=root),
        environment=replace(part.environment, source=source),
        routines=source.routines(),
    )
    base, head = (tree.moved(shipping.unpacked) for tree in trees)
    return part.compare(base, head, replace(history, top=Path(shipping.unpacked(history.top))))
