"""How often the dashboard finds a planted step in a noisy history, and how often it invents one."""

import numpy as np
from numpy.typing import NDArray

from gradgauge.reports.dashboard.steps import noisy_steps

_HISTORIES, _NEAR = 200, 2
_STEPS = (0.1, 0.2, 0.5)


def noisy_history(
    generator: np.random.Generator, commits: int, noise: float
) -> NDArray[np.float64]:
    """Log-normal noise, a slow drift of half its size, and 1 result in 20 up to 50% slower."""
    drift = np.zeros(commits)
    for index in range(1, commits):
        drift[index] = 0.8 * drift[index - 1] + 0.6 * generator.normal(0, noise / 2)
    outliers = 1 + (generator.random(commits) < 0.05) * generator.uniform(0.1, 0.5, commits)
    history: NDArray[np.float64] = np.exp(generator.normal(0, noise, commits) + drift) * outliers
    return history


def rates(commits: int, noise: float, histories: int = _HISTORIES) -> list[float]:
    """The share of flat histories with an alarm, then of each step found within two commits."""
    generator = np.random.default_rng(commits)
    counts = np.zeros(1 + len(_STEPS))
    for _ in range(histories):
        history = noisy_history(generator, commits, noise)
        counts[0] += bool(noisy_steps(history))
        place = generator.integers(commits // 4, 3 * commits // 4)
        for index, step in enumerate(_STEPS, 1):
            found = noisy_steps(history * np.where(np.arange(commits) >= place, 1 + step, 1))
            counts[index] += any(
                abs(s.first - place) <= _NEAR and s.after > s.before for s in found
            )
    return list(counts / histories)


if __name__ == "__main__":
    print("commits  noise  false alarm", *(f"{step:+7.0%}" for step in _STEPS))
    for length in (20, 100):
        for level in (0.02, 0.05, 0.1):
            false, *hits = rates(length, level)
            print(f"{length:7} {level:6.0%} {false:12.1%}", *(f"{hit:7.0%}" for hit in hits))
