"""Ending a recording or a diff, from the command line or from Python."""

from pathlib import Path

from rich.console import Console

from gradgauge.results import recordings
from gradgauge.results.diffs import Diff

_STYLES = {0: "bold green", 1: "bold red", 2: "bold yellow"}


def doubt(recording: recordings.Stored) -> str:
    """Say why a recording is of no use, or return an empty string."""
    if not recording.complete:
        return "the training ended with an error before the last step to record"
    if recording.steps:
        return recording.doubt
    if taken := recording.environment.get("taken"):
        return f"the training ended after step {taken}, before the first step to record"
    return (
        "nothing was recorded: no torch.optim.Optimizer took a step in the script's own process. "
        "For several ranks, use `torchrun --no-python gradgauge record`"
    )


def publish_recording(console: Console, recording: recordings.Stored, folder: Path) -> None:
    """Save a finished recording, and print its health. The caller must have claimed the folder."""
    if not (recording.complete and recording.steps):
        return
    recordings.save(recording, folder)
    for line, warns in (*recording.health.lines(), *((note, True) for note in recording.notes)):
        console.print(line, style="yellow" if warns else None, soft_wrap=True)
    first, last = recording.steps[0].number, recording.steps[-1].number
    steps = f"Steps {first} to {last} are" if last > first else f"Step {first} is"
    console.print(f"{steps} recorded in {folder}.", style="bold", soft_wrap=True)


def extent(diff: Diff) -> str:
    return (
        f"{len(diff.places):,} places in {diff.steps} step{'s' * (diff.steps != 1)} were compared."
    )


def print_diff(console: Console, diff: Diff) -> None:
    for name, health in zip(diff.names, diff.health, strict=True):
        for line in (line for line, warns in health.lines() if warns):
            console.print(f"{name}: {line}", style="yellow", soft_wrap=True)
    for note in diff.notes:
        console.print(note, style="yellow", soft_wrap=True)
    console.print(extent(diff), soft_wrap=True)
    summary, _, parting = str(diff).partition("\n")
    console.print(summary, style=_STYLES[diff.status], soft_wrap=True)
    console.print(f"\n{parting}\n" * bool(parting), soft_wrap=True)
