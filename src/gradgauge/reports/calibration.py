"""Printing the result of a calibration in the terminal."""

from rich.console import Console
from scipy import special

from gradgauge.gate.calibration import SLOWDOWNS, Calibration
from gradgauge.reports.terminal import plain_table


def print_calibration(console: Console, found: Calibration) -> None:
    title = "Slowdowns that the gate would catch, in each routine's noisiest case"
    headings = ("noise", *(f"{slowdown:.0%}" for slowdown in SLOWDOWNS), "95 times in 100")
    table = plain_table(title, "routine", right=headings)
    for each in found.routines:
        smallest = "over 50%" if each.smallest_visible is None else f"{each.smallest_visible:.1%}"
        table.add_row(
            each.routine,
            f"{each.noise:.1%}",
            *(f"{share:.0%}" for share in each.caught.values()),
            smallest,
        )
    console.print(table)
    console.print(
        "The shares come from replaying the gate's test on the noise that was measured.\n"
    )

    failed, runs = found.false_alarms, found.runs
    at_most = 1.0 if failed == runs else special.bdtri(failed, runs, 0.05)
    console.print(
        f"Unchanged code failed the gate in {found.false_alarms} of {found.runs} runs, which "
        f"puts the rate below {at_most:.0%} with 95% confidence; more --seconds narrow that. "
        f"{found.inconclusive} of {found.cases} cases were inconclusive."
    )
    loose = [each for each in found.routines if (each.suggested_threshold or 1) > each.threshold]
    if not loose:
        console.print("The thresholds suit this machine.")
        return
    console.print(
        "\nFor clear answers on this machine, raise --budget, or put in pyproject.toml:\n"
    )
    for each in loose:
        if each.suggested_threshold is None:
            console.print(f"# {each.routine} is too noisy here for any threshold up to 0.5")
        else:
            console.print(
                f"[tool.gradgauge.routines.{each.routine}]\ntime = {each.suggested_threshold}"
            )
