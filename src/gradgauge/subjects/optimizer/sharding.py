"""The same steps in two local processes, with the weights sharded by FSDP2."""

import os
import sys
import tempfile
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import init_device_mesh

from gradgauge.core import processes
from gradgauge.core.errors import Unavailable, explain
from gradgauge.subjects.optimizer.stepping import Setup, Stepper, step_count

_PROCESSES = 2
_PATIENCE = timedelta(seconds=120)


class _Plane(nn.Module):
    """Its gradients are the given slopes, and it shows the weights that a forward pass sees."""

    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(weights)
        self.seen: list[Tensor] = []

    def forward(self, slopes: list[Tensor]) -> Tensor:
        self.seen = [weight.detach().clone() for weight in self.weights]
        pairs = zip(self.weights, slopes, strict=True)
        return torch.stack([(weight * slope).sum() for weight, slope in pairs]).sum()


class _ShardedStepper(Stepper):
    def _parameters(self) -> list[nn.Parameter]:
        from torch.distributed.fsdp import fully_shard  # It is slow to import.

        self.model = _Plane(self.memory)
        fully_shard(self.model, mesh=init_device_mesh("cpu", (_PROCESSES,)))
        return list(self.model.parameters())

    def feed(self, factor: float = 1.0) -> None:
        self.model.zero_grad()
        self.model(list(self.gradients(self.taken))).backward()


def sharded_weights(setup: Setup) -> list[Tensor] | str:
    """Return the weights after the last step, or words that say what went wrong."""
    if sys.platform != "linux" or not distributed.is_available():
        raise Unavailable("sharding is checked only on Linux, with torch.distributed")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if status := processes.run_forks(partial(_run, setup, folder), _PROCESSES):
            causes = sorted(folder.glob("*.error"), key=lambda file: file.stat().st_mtime_ns)
            if causes:
                return f"raises {causes[0].read_text('utf-8')}"
            return f"a process ended with {processes.describe_status(status)}"
        weights: list[Tensor] = torch.load(folder / "0.pt")
        return weights


def _run(setup: Setup, folder: Path, rank: int) -> None:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group(
        "gloo", (folder / "store").as_uri(), rank=rank, world_size=_PROCESSES, timeout=_PATIENCE
    )
    try:
        stepper = _ShardedStepper(setup)
        stepper.advance_to(step_count(setup.call))
        stepper.model(list(stepper.gradients(0)))
    except Exception as error:
        (folder / f"{rank}.error").write_text(explain(error), "utf-8")
        raise SystemExit(1) from None
    torch.save(stepper.model.seen, folder / f"{rank}.pt")
    distributed.barrier()
    distributed.destroy_process_group()
