"""What one recorded training run shows by itself."""

from dataclasses import dataclass, field

from gradgauge.core.errors import some_of

_NOTABLE = 0.05  # A share of lost values from which it is a warning.


@dataclass
class Health:
    """What one run shows by itself, in its watched steps.

    Args:
        without_gradient: The trainable parameters that never get a gradient other than 0.
        never_move: Those that get one, and yet keep all their values.
        frozen: The number of parameters with `requires_grad=False`.
        lost_updates: The share of the updates to single weights that rounding has lost.
        float16_underflow: The share of the gradients' values that float16 rounds to 0, or would.
        worst_underflow: The gradient in which that share is largest.
        uses_float16: Whether any gradient was computed in float16.

    >>> Health(lost_updates=0.98).lost_updates
    0.98
    """

    without_gradient: list[str] = field(default_factory=list)
    never_move: list[str] = field(default_factory=list)
    frozen: int = 0
    lost_updates: float = 0.0
    float16_underflow: float = 0.0
    worst_underflow: str = ""
    uses_float16: bool = False

    def lines(self) -> list[tuple[str, bool]]:
        """Return it in sentences, each with whether it is a warning."""
        lines = []
        for names, one, several in (
            (self.without_gradient, "gets no gradient", "get no gradient"),
            (self.never_move, "has a gradient but never moves", "have a gradient but never move"),
        ):
            if names:
                counted = (
                    f"{len(names)} parameters {several}" if names[1:] else f"1 parameter {one}"
                )
                lines.append((f"{counted}: {some_of(names, 4)}.", True))
        lines += [("Every trainable parameter gets a gradient and moves.", False)] * (not lines)
        if self.frozen:
            lines.append((f"Another {self.frozen} are frozen by requires_grad=False.", False))
        lost, underflow = self.lost_updates, self.float16_underflow
        lines.append(
            (f"Rounding loses {lost:.1%} of the updates to single weights.", lost > _NOTABLE)
        )
        verb = "underflow" if self.uses_float16 else "would underflow"
        where = f", most of all at {self.worst_underflow}" * (underflow >= 5e-4)
        warns = self.uses_float16 and underflow > _NOTABLE
        return [*lines, (f"{underflow:.1%} of the gradients' values {verb} float16{where}.", warns)]
