"""Running tasks on a Ray cluster. Ray places and retries them, and each starts its own workers."""

import logging
import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from gradgauge.cases import Group, by_device
from gradgauge.core.errors import UsageError, command_failure, describe
from gradgauge.core.processes import scratch_folder
from gradgauge.execution import shipping
from gradgauge.execution.pool import Pool
from gradgauge.execution.worker import Environment, describe_device
from gradgauge.results.environment import describe_machine
from gradgauge.results.records import Result, host_name

_RESOURCES = {"cpu": "CPU", "npu-standin": "CPU", "npu": "NPU", "cuda": "GPU", "xpu": "GPU"}
_RETRIES = 10  # Of a task whose node is lost. A subject's crash is a result, and no cause for one.
_IDLE_SECONDS, _CLIENT_PORT = 1.0, "10001"
# Where nothing is timed, so many groups share a worker, because starting a card takes seconds.
_GROUPS_PER_TASK = 16


class Task(NamedTuple):
    device: str
    threads: int
    function: Callable[..., Any]
    arguments: tuple[Any, ...]


class Done(NamedTuple):
    value: Any
    machine: dict[str, Any]  # The description of the host that ran the task.


@dataclass(frozen=True)
class Cluster:
    _ray: Any

    def places(self, device: str) -> int:
        """Return how many tasks on this device can run at once."""
        resource = _resource(device)
        if not (count := int(self._ray.cluster_resources().get(resource, 0))):
            raise UsageError(
                f"no node of the Ray cluster has the resource {resource}, for {device}"
            )
        return count

    def run(self, tasks: Sequence[Task]) -> Iterator[Done | None]:
        """Yield each task's answer as it arrives, and None for each second without one."""
        for device in {task.device for task in tasks}:
            self.places(device)
        dumps, folder = self._ray.cloudpickle.dumps, str(Path.cwd())

        def sealed(work: bytes) -> bytes:
            """Ray Client's server opens whatever is not bytes, and would have to import torch."""
            return bytes(dumps(pickle.loads(work)()))

        # Without max_calls, Ray would start a new process for every task that has a GPU.
        remote = self._ray.remote(max_calls=0, max_retries=_RETRIES)(sealed)
        waiting = [
            remote.options(**_needs(task)).remote(dumps(partial(_on_a_node, task, folder)))
            for task in tasks
        ]
        while waiting:
            ready, waiting = self._ray.wait(waiting, timeout=_IDLE_SECONDS)
            try:
                done = pickle.loads(self._ray.get(ready[0])) if ready else None
            except self._ray.exceptions.RayError as error:
                cause = str(error).strip().rpartition("\n")[2]
                raise UsageError(f"Ray could not run a task: {cause}") from None
            if isinstance(done, str):
                raise UsageError(done)
            yield done


@contextmanager
def connected(address: str, paths: Iterable[str]) -> Iterator[Cluster]:
    """Connect to a cluster, and send its nodes a copy of `paths`. Leaving cancels all tasks."""
    try:
        ray = import_module("ray")
    except ImportError:
        raise UsageError(
            '--ray needs Ray. In a clone of gradgauge, run: pip install ".[ray]"'
        ) from None
    if address.strip() in ("", "local"):
        raise UsageError("--ray takes the HOST:PORT of a cluster that is running, or 'auto'")
    with tempfile.TemporaryDirectory(dir=scratch_folder()) as folder:
        shipping.pack(Path(folder), paths)
        runtime = {"working_dir": folder, "env_vars": {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}}
        try:
            ray.init(
                _reachable(address.strip()),
                runtime_env=runtime,
                log_to_driver=False,
                logging_level=logging.ERROR,
            )
        except Exception as error:
            ray.shutdown()
            raise UsageError(
                f"cannot use the Ray cluster at {address}: {describe(error)}"
            ) from None
        try:
            yield Cluster(ray)
        finally:
            ray.shutdown()


def _reachable(address: str) -> str:
    """Return the address at which this host can use the cluster.

    The head's own port serves only hosts that run a node. Any other goes through Ray Client.
    """
    import psutil  # A worker in another environment may lack it.

    is_a_node = any(each.info["name"] == "raylet" for each in psutil.process_iter(["name"]))
    if is_a_node or address == "auto" or "://" in address:
        return address
    host, _, port = address.rpartition(":")
    return f"ray://{address if port == _CLIENT_PORT else f'{host or address}:{_CLIENT_PORT}'}"


def paths_of(*holders: Any) -> tuple[list[str], list[Any]]:
    """Return the resolved paths of these sources and trees, and copies of them that use those."""
    paths: list[str] = []

    def resolve(path: str) -> str:
        paths.append(str(Path(path).resolve()))
        return paths[-1]

    return paths, [holder.moved(resolve) for holder in holders]


def evaluate_on(
    address: str,
    environment: Environment,
    groups: Sequence[Group],
    request: Mapping[str, Any],
    fresh_workers: bool,
) -> Generator[tuple[list[Result], dict[str, str], dict[str, Any]], None, None]:
    """Yield each group's results, the digests of the files imported, and its host's description."""
    paths, (source,) = paths_of(environment.source)
    environment, tasks = replace(environment, source=source), []
    with connected(address, paths) as cluster:
        for device, own in by_device(groups).items():
            even = max(len(own) // (2 * cluster.places(device)), 1)
            size = 1 if fresh_workers else min(even, _GROUPS_PER_TASK)
            for share in (own[start : start + size] for start in range(0, len(own), size)):
                threads = max(group.setting.threads for group in share)
                tasks.append(Task(device, threads, _evaluate, (environment, share, request)))
        for done in cluster.run(tasks):
            for results, files in done.value if done else [([], {})]:
                yield results, files, done.machine if done else {}


def _resource(device: str) -> str:
    if device not in _RESOURCES:
        raise UsageError(
            f"--ray chooses the card itself, and takes one of: {', '.join(_RESOURCES)}"
        )
    return _RESOURCES[device]


def _needs(task: Task) -> dict[str, Any]:
    resource = _resource(task.device)
    cards: dict[str, Any] = {"GPU": {"num_gpus": 1}, "NPU": {"resources": {"NPU": 1}}}
    return {"num_cpus": task.threads, **cards.get(resource, {})}


def _on_a_node(task: Task, folder: str) -> Done | str:
    """Run the task, or return why the command must end. Only the task's card is visible."""
    vars(sys.modules["__main__"]).pop("__file__", None)  # Or every worker would import Ray's.
    try:
        Path(shipping.unpacked(folder)).mkdir(parents=True, exist_ok=True)
        os.chdir(shipping.unpacked(folder))
        machine = _machine(task.device)
        return Done(task.function(*task.arguments), machine)
    except Exception as error:
        return f"on {host_name()}: {command_failure(error)}"


@cache
def _machine(device: str) -> dict[str, Any]:
    return describe_machine({device: describe_device(device)})


def _evaluate(environment: Environment, groups: list[Group], request: Mapping[str, Any]) -> Any:
    source = environment.source.moved(shipping.unpacked)
    with Pool(replace(environment, source=source), source.routines(), groups, request) as pool:
        return [(results, pool.files) for results in pool if results]
