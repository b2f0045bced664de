"""Zhang et al. 2021: natural policy gradient fails under corrupted rewards, and Sever rescues it.

A logistic policy on Gymnasium's CartPole-v1, cut off at 200 steps. In a corrupted episode every
reward is multiplied by -100.
"""

from collections.abc import Iterator

import gymnasium
import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor

from gradgauge_impl import sever
from studies.papers.bands import draw_bands

ITERATION, RETURN = "iteration", "true return (at most 200)"
_EPISODES, _HORIZON, _ITERATIONS = 100, 200, 40
_DISCOUNT, _STEP_DIVERGENCE, _DAMPING, _ATTACK = 0.99, 0.01, 1e-3, -100.0
# The share of corrupted episodes, and of samples that each of Sever's four rounds drops.
METHODS = {
    "1% corrupted, Sever drops 2%": (0.01, 0.005),
    "1% corrupted, no filter": (0.01, 0.0),
    "clean, no filter": (0.0, 0.0),
    "clean, Sever drops 2%": (0.0, 0.005),
    "clean, Sever drops 20%": (0.0, 0.05),
}


def measure(seed: int) -> Iterator[dict[str, object]]:
    for method, (corrupted, fraction) in METHODS.items():
        generator, policy = torch.Generator().manual_seed(seed), torch.zeros(5)
        for iteration in range(_ITERATIONS):
            scores, alive = _roll_out(policy, generator)
            yield {"method": method, ITERATION: iteration, RETURN: float(alive.sum()) / _EPISODES}
            rewards = alive.float()
            rewards[:, : round(corrupted * _EPISODES)] *= _ATTACK
            grad_logp, returns = scores[alive], _discounted(rewards)[alive]
            advantages = (returns - returns.mean()) / returns.std()
            direction = sever(
                grad_logp * advantages[:, None],
                grad_logp,
                fraction=fraction,
                damping=_DAMPING,
                normalize=True,
            ).direction
            curvature = (grad_logp @ direction).square().mean() + _DAMPING * direction @ direction
            policy += (2 * _STEP_DIVERGENCE / curvature.clamp_min(1e-30)).sqrt() * direction


def _roll_out(policy: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """By step and episode: the gradient of log pi(action), and whether the pole still stands."""
    environments = gymnasium.make_vec("CartPole-v1", _EPISODES)
    observations, _ = environments.reset(seed=int(torch.randint(2**31, (), generator=generator)))
    scores: list[Tensor] = []
    alive = [torch.ones(_EPISODES, dtype=torch.bool)]
    while len(scores) < _HORIZON and alive[-1].any():
        features = torch.nn.functional.pad(torch.as_tensor(observations), (0, 1), value=1.0)
        chances = (features @ policy).sigmoid()
        actions = chances.bernoulli(generator=generator)
        scores.append(features * (actions - chances)[:, None])
        observations, _, fell, _, _ = environments.step(actions.long().numpy())
        alive.append(alive[-1] & ~torch.as_tensor(fell))
    return torch.stack(scores), torch.stack(alive[:-1])


def _discounted(rewards: Tensor) -> Tensor:
    returns = rewards.clone()
    for step in reversed(range(len(returns) - 1)):
        returns[step] += _DISCOUNT * returns[step + 1]
    return returns


def summarise(table: pd.DataFrame) -> pd.DataFrame:
    last = table[table[ITERATION] == _ITERATIONS - 1]
    return last.groupby("method")[RETURN].agg(["mean", "min", "max"])


def draw(figure: Figure, table: pd.DataFrame) -> None:
    axes = figure.subplots()
    draw_bands(axes, table, ITERATION, ITERATION, RETURN)
    figure.legend(loc="outside right center", frameon=False)
