"""Everything outside the code that can change a figure."""

import json
import platform
from collections.abc import Iterable
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import cpuinfo
import torch

from gradgauge.cases import thread_count
from gradgauge.declarations.project import Project
from gradgauge.devices.base import interprets_triton
from gradgauge.git import GitError, git
from gradgauge.results.records import host_name

_PACKAGES = ("gradgauge", "torch", "numba", "numpy", "torch-npu")


def describe_environment(project: Project, devices: dict[str, Any]) -> dict[str, Any]:
    """Describe the machine and its software. `devices` describes each accelerator in use."""
    commit, dirty = _source_state(project.root)
    date = datetime.now(UTC).isoformat(timespec="seconds")
    return {"commit": commit, "dirty": dirty, "date": date} | describe_machine(devices)


def describe_machine(devices: dict[str, Any]) -> dict[str, Any]:
    processor = describe_processor()
    return {
        "machine": host_name(),
        "system": platform.platform(),
        "processor": processor["model"],
        "cores": thread_count("all"),
        "versions": {"python": platform.python_version()}
        | {name: _version(name) for name in _PACKAGES},
        "switches": processor["switches"],
        "accelerators": {name: found for name, found in devices.items() if found},
    }


def hosts_note(machines: Iterable[dict[str, Any]]) -> list[str]:
    """Return a note that names the hosts on which the cases were measured, if any are given."""
    hosts = set()
    for each in machines:
        model = next((card["model"] for card in each["accelerators"].values()), each["processor"])
        hosts.add(f"{each['machine']} ({model}, torch {each['versions']['torch']})")
    return [f"Measured on these hosts: {', '.join(sorted(hosts))}."] if hosts else []


def describe_processor() -> dict[str, Any]:
    return {
        "model": _processor_model(),
        "switches": {
            "cpu_capability": torch.backends.cpu.get_cpu_capability(),
            "float32_matmul_precision": _matmul_precision(),
        }
        | ({"triton": "Triton's interpreter"} if interprets_triton() else {}),
    }


def _matmul_precision() -> str:
    # torch.get_float32_matmul_precision raises once the settings of torch 2.9 have been used.
    if settings := getattr(torch.backends.mkldnn, "matmul", None):
        return str(settings.fp32_precision).replace("none", "ieee")
    return torch.get_float32_matmul_precision().replace("highest", "ieee")


@cache
def _processor_model() -> str:
    return str(cpuinfo.get_cpu_info().get("brand_raw") or platform.machine())


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _source_state(root: Path | None) -> tuple[str, bool | None]:
    """Return the commit that is measured, and whether the working tree differs from it."""
    if root is None:  # The bundled suite, so the folder that we run in says nothing.
        origin = json.loads(metadata.distribution("gradgauge").read_text("direct_url.json") or "{}")
        commit = origin.get("vcs_info", {}).get("commit_id")
        return (commit, False) if commit else ("unknown", None)
    try:
        return git(root, "rev-parse", "HEAD"), bool(git(root, "status", "--porcelain"))
    except GitError:
        return "unknown", None
