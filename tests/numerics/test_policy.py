"""Each constant of the policy is pinned by a fault that passes once it is loosened twofold."""

from functools import reduce

import pytest
import torch

from gradgauge.numerics import policy
from gradgauge.numerics.arithmetic import in_float64
from gradgauge.numerics.bounds import relative_to_baseline
from gradgauge.numerics.checks import Check
from gradgauge.numerics.formats import last_place, typical_rounding
from gradgauge.numerics.judge import judge
from gradgauge.numerics.noise import Noise
from gradgauge.numerics.oracle import AsWritten, Oracle, Result

SINGLE, HALF = torch.float32, torch.bfloat16


def values(count, seed=0):
    return 1 + torch.rand(count, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def signs(count):
    return (-1.0) ** torch.arange(count, dtype=torch.float64)


def first(count):
    return (torch.arange(count) == 0).double()


def oracle_of(function, x, **more):
    def noisy(rounding):
        with in_float64(rounding=rounding):
            return {"value": function(rounding.perturb(x.clone()))}

    return Oracle({"value": function(x)}, noisy, **more)


def drowned_in_noise(size):
    exact = values(10_000)
    return judge("value", exact.float(), exact, Noise(SINGLE, least=size))


def one_element_in_noise(size):
    exact = values(10_000)
    return judge("value", (exact + size * first(10_000)).float(), exact, Noise(SINGLE, least=1e-3))


def scattered_in_float32(size):
    exact = values(10_000)
    return judge("value", (exact + size * signs(10_000)).float(), exact, Noise(SINGLE))


def scattered_over_four_elements(size):
    exact = values(4)
    return judge("value", (exact + size * signs(4)).float(), exact, Noise(SINGLE, least=1e-3))


def last_places_off(size, count=10_000, misrounded=0, noisier=0):
    exact = values(count)
    place = last_place(exact, HALF)
    got = exact + size * place * first(count)
    # Those that lie nearest to a tie are rounded the other way.
    errors = exact.to(HALF).double() - exact
    near_ties = errors.abs().topk(misrounded).indices
    got[near_ties] -= errors[near_ties]
    runs = [noisier * typical_rounding(HALF) * exact * signs(count)] * 15
    return judge("value", got.to(HALF), exact, Noise(HALF, [runs] if noisier else ()))


def one_of_few_elements(size):
    return last_places_off(size, count=100)


def one_of_500_elements(size):
    return last_places_off(size, count=500)


def one_element_beside_misrounded_ones(size):
    return last_places_off(size, misrounded=170)


def one_noisy_element(size):
    return last_places_off(size, noisier=6)


def gain_in_bfloat16(size):
    exact = values(100_000)
    return judge("value", ((1 + size) * exact).to(HALF), exact, Noise(HALF))


def gain_of_an_update(size):
    start, update = (1000 * values(100_000, 1)).float().double(), values(100_000)
    got = (start + (1 + size) * update).float()
    return judge("update", got, start + update, Noise(SINGLE), start=start)


def scattered_after(function, dtype, size, **how):
    oracle = oracle_of(function, values(5000), as_written=lambda: AsWritten({}, {}, widens=True))
    got = oracle.exact["value"] + size * signs(5000)
    return oracle.judge(Result("value", got.to(dtype), **how))


def scattered_after_cancelling(size):
    return scattered_after(lambda x: x + 1000 - 1000, SINGLE, size)


def scattered_after_eight_additions(size):
    return scattered_after(lambda x: reduce(torch.add, [x] * 9), HALF, size)


def scattered_where_the_trusted_code_widens(size):
    return scattered_after(lambda x: x + 100 - 100, HALF, size, may_cancel=False)


def long_sum_of_equal_terms(size):
    oracle = oracle_of(torch.sum, torch.full((2**17,), 0.1, dtype=torch.float64))
    return oracle.judge(Result("value", ((1 + size) * oracle.exact["value"]).float()))


def flipped_beside_a_kink(distance):
    x = values(1000)
    x[0] = 0.5 + distance
    oracle = oracle_of(lambda x: (x > 0.5).double(), x)
    return oracle.judge(Result("value", (oracle.exact["value"] - first(1000)).float()))


# The factor that loosens each constant, and a fault with its size.
def beside_a_baseline(size):
    return relative_to_baseline(Check("value", size), Check("value", 1.0), "peer", excuse=True)


PINS = {
    "PLAINLY_WRONG": (2, drowned_in_noise, 0.26),
    "FALSE_ALARM_RATE": (1 / 2, one_element_in_noise, 0.00892),
    "ESTIMATION_MARGIN": (2, one_element_in_noise, 0.013),
    "WIDE_ROUNDINGS": (2, scattered_in_float32, 1.9e-06),
    "NORM_LIMIT": (2, scattered_in_float32, 1.9e-06),
    "NORM_LUCK": (2, scattered_over_four_elements, 0.006),
    "ELEMENT_ROUNDINGS": (2, one_of_few_elements, 9.79),
    "MISROUNDED_SHARE": (1 / 2, one_element_beside_misrounded_ones, 3.4),
    "FEWEST_TO_SHOW_ONE_ROUNDING": (2, one_of_500_elements, 3.4),
    "ROUNDED_ONCE_ULPS": (2, last_places_off, 2.1),
    "WELL_CONDITIONED": (1 / 2, one_noisy_element, 5.3),
    "BIAS_ROUNDINGS": (2, gain_in_bfloat16, 0.00033),
    "UPDATE_GAIN": (2, gain_of_an_update, 2.8e-05),
    "WIDE_OPERATION_ROUNDINGS": (2, scattered_after_cancelling, 0.00031),
    "LONGEST_NARROW_SUM": (2, scattered_after_eight_additions, 0.076),
    "NARROW_INTERMEDIATES": (2, scattered_where_the_trusted_code_widens, 0.042),
    "LONGEST_RUNNING_SUM": (2, long_sum_of_equal_terms, 0.0046),
    "TIMES_THE_BASELINE": (2, beside_a_baseline, 5),
    "JUMP_REACH": (2, flipped_beside_a_kink, 1.2e-06),
}


@pytest.mark.parametrize("name", PINS)
def test_a_fault_passes_once_the_constant_is_loosened(name, monkeypatch):
    factor, fault, size = PINS[name]
    assert fault(size).status != "ok"
    monkeypatch.setattr(policy, name, factor * getattr(policy, name))
    assert fault(size).status == "ok"


def rows_with_shared_noise(rows, gain, scatter):
    """Each row of the noisy runs is off by one rounding, and of the result by `scatter` of one."""
    exact, unit = values(rows * 256).view(rows, 256), typical_rounding(HALF)
    lots = torch.Generator().manual_seed(1)
    own, *runs = unit * exact * torch.randn(13, rows, 1, generator=lots, dtype=torch.float64)
    got = (exact * (1 + gain * unit) + scatter * own).to(HALF)
    return judge("value", got, exact, Noise(HALF, samples=[runs]))


def test_a_bias_is_excused_only_as_far_as_the_rows_scatter():
    assert rows_with_shared_noise(256, gain=0.2, scatter=1).status == "ok"
    assert rows_with_shared_noise(256, gain=0.2, scatter=0).cause == "gain"
    assert rows_with_shared_noise(1, gain=1, scatter=0).status == "ok"


@pytest.mark.parametrize("cancels", [False, True])
def test_a_small_element_is_held_to_its_own_last_place_unless_its_terms_cancel(cancels):
    exact = values(10_000) * (1 - 0.99 * first(10_000))
    runs = [typical_rounding(HALF) * (torch.ones_like(exact) if cancels else exact)]
    got = (exact + 3 * last_place(exact, HALF) * first(10_000)).to(HALF)
    assert judge("value", got, exact, Noise(HALF, [runs], may_cancel=False)).passed == cancels
