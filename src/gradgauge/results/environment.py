"""Everything outside the code that can change a figure."""

import json
import os
import platform
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import cpuinfo
import torch

from gradgauge.cases import thread_count
from gradgauge.declarations.project import Project
from gradgauge.git import GitError, git

# torch.get_float32_matmul_precision raises once any back end's own setting has been used.
_MATMUL: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
_PACKAGES = ("gradgauge", "torch", "numba", "numpy", "torch-npu")


def describe_environment(project: Project, devices: dict[str, Any]) -> dict[str, Any]:
    """`devices` holds the description of each accelerator in use."""
    commit, dirty = _source_state(project.root)
    processor = describe_processor()
    return {
        "commit": commit,
        "dirty": dirty,
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "machine": os.environ.get("GRADGAUGE_MACHINE") or platform.node(),
        "system": platform.platform(),
        "processor": processor["model"],
        "cores": thread_count("all"),
        "versions": {"python": platform.python_version()}
        | {name: _version(name) for name in _PACKAGES},
        "switches": processor["switches"],
        "accelerators": {name: found for name, found in devices.items() if found},
    }


def describe_processor() -> dict[str, Any]:
    return {
        "model": _processor_model(),
        "switches": {
            "cpu_capability": torch.backends.cpu.get_cpu_capability(),
            "float32_matmul_precision": _MATMUL.fp32_precision.replace("none", "ieee"),
        },
    }


@cache
def _processor_model() -> str:
    return str(cpuinfo.get_cpu_info().get("brand_raw") or platform.machine())


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _source_state(root: Path | None) -> tuple[str, bool | None]:
    """The commit that is measured, and whether the tree differs from it."""
    if root is None:  # The bundled suite, so the folder that we run in says nothing.
        origin = json.loads(metadata.distribution("gradgauge").read_text("direct_url.json") or "{}")
        commit = origin.get("vcs_info", {}).get("commit_id")
        return (commit, False) if commit else ("unknown", None)
    try:
        return git(root, "rev-parse", "HEAD"), bool(git(root, "status", "--porcelain"))
    except GitError:
        return "unknown", None
