"""`gradgauge run`."""

from functools import partial
from pathlib import Path

from gradgauge.cases import take_shard
from gradgauge.cli import options, session
from gradgauge.cli.output import console
from gradgauge.measurements import timing
from gradgauge.reports.terminal import print_results
from gradgauge.workers.measure import measure
from gradgauge.workers.supervisor import DEFAULT_TIMEOUT, run_groups


def run(
    quick: options.Quick = False,
    out: options.Out = Path("reports/latest"),
    shard: options.Shard = None,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
    routine: options.Routines = None,
    variant: options.Variants = None,
    workload: options.Workloads = None,
    dtype: options.Dtypes = None,
    device: options.Devices = None,
    threads: options.Threads = None,
) -> None:
    """Measure time, memory and error, and write the report."""
    filters = options.filters(routine, variant, workload, dtype, device, threads, quick=quick)
    project, suite, groups = session.plan(filters)
    groups = take_shard(groups, shard)
    task = partial(measure, budget=timing.QUICK if quick else timing.FULL)
    labels = [str(group.setting) for group in groups]
    batches = run_groups(suite, groups, task, timeout)
    session.conduct("run", project, batches, labels, out, partial(print_results, console))
