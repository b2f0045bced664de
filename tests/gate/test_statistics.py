"""The gate's decisions, on simulated noise."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradgauge import UsageError
from gradgauge.cases import take_shard
from gradgauge.gate import sequential
from gradgauge.gate.bisection import first_bad
from gradgauge.gate.calibration import sensitivity


def decide(chance, ratio, noise, cases=1):
    seen = []
    while not sequential.is_settled(seen, 0.02, cases):
        seen.append(chance.gauss(math.log(ratio), noise))
    return sequential.estimate(seen, 0.02, cases)


@pytest.mark.parametrize("cases", [1, 20])
def test_false_alarms_are_held_to_half_a_percent_over_all_looks_and_cases(cases):
    chance, runs = random.Random(0), 40_000 // cases
    # So much noise that the threshold protects nothing, and every look is taken.
    alarms = sum(
        any(decide(chance, 1, 0.3, cases).verdict == "slower" for _ in range(cases))
        for _ in range(runs)
    )
    assert 0 < alarms <= 0.005 * runs


@pytest.mark.parametrize(("ratio", "verdict"), [(1.05, "slower"), (0.95, "faster"), (1.0, "same")])
@pytest.mark.parametrize("noise", [0.005, 0.03])
def test_a_clear_change_is_found_and_the_interval_holds_it(ratio, verdict, noise):
    chance = random.Random(0)
    estimates = [decide(chance, ratio, noise, cases=24) for _ in range(200)]
    assert sum(each.verdict == verdict for each in estimates) >= 198
    assert sum(each.low < ratio < each.high for each in estimates) >= 198


def test_it_samples_longer_where_the_answer_is_unclear():
    chance = random.Random(0)
    quiet, noisy, hopeless = (decide(chance, 1, noise) for noise in (0.001, 0.03, 0.5))
    assert quiet.pairs == sequential.LOOKS[0] < noisy.pairs < hopeless.pairs == sequential.LOOKS[-1]
    assert hopeless.verdict == "inconclusive"


def test_calibration_suggests_a_wider_threshold_for_more_noise():
    chance = random.Random(0)
    quiet, noisy = (
        sensitivity("r", [chance.gauss(0, noise) for _ in range(200)], 0.02, cases=2, most_pairs=19)
        for noise in (0.003, 0.08)
    )
    assert (quiet.caught[0.05], quiet.smallest_visible, quiet.suggested_threshold) == (
        1,
        0.03,
        0.02,
    )
    assert noisy.caught[0.05] < 0.5
    assert noisy.smallest_visible >= 0.1
    assert noisy.suggested_threshold >= 0.05


@given(st.integers(1, 30), st.data())
def test_bisection_narrows_to_the_culprit_and_the_skipped_run_around_it(count, data):
    culprit = data.draw(st.integers(0, count - 1))
    skipped = data.draw(st.sets(st.integers(0, count - 1))) - {count - 1}
    suspects = first_bad(
        list(range(count)), lambda commit: None if commit in skipped else commit >= culprit
    )
    assert culprit in suspects
    assert set(suspects[:-1]) <= skipped


@given(st.integers(1, 9), st.integers(0, 30))
def test_shards_hold_each_item_once(count, extra):
    items = list(range(count + extra))
    assert sorted(i for n in range(count) for i in take_shard(items, f"{n + 1}/{count}")) == items


@pytest.mark.parametrize("shard", ["0/2", "3/2", "2", "a/b", "1/9"])
def test_a_bad_shard_is_refused(shard):
    with pytest.raises(UsageError, match="--shard"):
        take_shard([1, 2, 3], shard)
