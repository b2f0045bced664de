"""`gradgauge run`."""

from functools import partial
from pathlib import Path

from gradgauge.cases import take_shard
from gradgauge.cli import options, planning, session
from gradgauge.cli.output import console
from gradgauge.measurements import timing
from gradgauge.reports.terminal import print_results
from gradgauge.workers.measure import measure
from gradgauge.workers.supervisor import DEFAULT_TIMEOUT, run_groups


@options.with_selection
def run(
    selection: options.Selection,
    quick: options.Quick = False,
    out: options.Out = Path("reports/latest"),
    shard: options.Shard = None,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Measure time, memory and error, and write the report."""
    plan = planning.plan(selection, selection.filters(quick=quick))
    groups = take_shard(plan.groups, shard)
    task = partial(measure, budget=timing.QUICK if quick else timing.FULL)
    labels = [str(group.setting) for group in groups]
    batches = run_groups(plan.suite, groups, task, timeout)
    session.conduct("run", plan, batches, labels, out, partial(print_results, console))
