"""The cause of a regression, as the gate stores it."""

from dataclasses import dataclass

from gradgauge.metrics import figures


@dataclass(frozen=True)
class Cause:
    """A function or operator that costs more at the head than at the base."""

    name: str
    base_calls: float
    head_calls: float
    place: str  # "FILE:LINE", if it is known.
    within: str = ""  # The function that has this line, if that is another.
    rise: float = 0.0  # In seconds or bytes, for one run.
    share: float | None = None  # Of the whole difference. None if only calls were compared.
    mostly: str = ""  # For extra calls of a function: the part inside that takes most of the rise.
    sure: bool = True  # Whether the rise stands out from the noise of the profiles.

    def describe(self, metric: str) -> str:
        """Return a sentence with the names of code between backticks."""
        before, now = (f"{round(calls, 1):,.10g}" for calls in (self.base_calls, self.head_calls))
        size = figures.seconds(self.rise) if metric == "time" else figures.size(self.rise)
        text = f"`{self.name}` went from {before} to {now} calls"
        if before == now:
            text = f"`{self.name}` takes {size} more in the same {now} call{'s' * (now != '1')}"
        text += f", at {self.place}" * bool(self.place) + f" in `{self.within}`" * bool(self.within)
        if self.share is not None:
            verb = "explains" if self.sure else "may explain"
            text += f", and {verb} {self.share:.0%} of the difference"
        return text + f", mostly through `{self.mostly}`" * bool(self.mostly) + "."
