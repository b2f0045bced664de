"""The program that stands in for the parent inside another Python environment.

It starts a worker there for each connection, and passes requests and replies between the two.
"""

import json
import os
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Listener

from gradgauge.core.processes import LENT
from gradgauge.execution.server import worker_context
from gradgauge.execution.tree import Tree
from gradgauge.execution.worker import Environment
from gradgauge.source import Source


def serve() -> None:
    worker_context()
    listener = Listener(backlog=64)  # A socket in a folder that only this user can enter.
    print(f"\n{LENT}{json.dumps(listener.address)}", flush=True)
    os.dup2(2, 1)
    threading.Thread(target=_accept, args=(listener,), daemon=True).start()
    sys.stdin.read()


def _accept(listener: Listener) -> None:
    while True:
        threading.Thread(target=_relay, args=(listener.accept(),), daemon=True).start()


@dataclass(frozen=True)
class _HungUp:
    connection: Connection

    def is_set(self) -> bool:
        return self.connection.poll()  # Nothing else arrives while a request is open.


def _relay(connection: Connection) -> None:
    with connection, suppress(EOFError, OSError, KeyboardInterrupt):
        _, start = json.loads(connection.recv_bytes())
        tree = start["tree"] and Tree(**start["tree"])
        environment = Environment(
            Source(**start["source"]), tree, start["timeout"], card=start["card"]
        )
        with environment.start(_HungUp(connection)) as worker:
            while True:
                operation, arguments = json.loads(connection.recv_bytes())
                worker.send(operation, **arguments)
                connection.send_bytes(json.dumps([*worker.reply(), worker.activity]).encode())
