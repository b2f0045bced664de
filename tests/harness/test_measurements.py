import itertools
import math
from dataclasses import replace

import pytest
import torch
from benchmarks.categorical import entropy
from benchmarks.rmsprop import rmsprop

from gradgauge import Scenario, Variant, Workload
from gradgauge.cases import Setting
from gradgauge.core.call import copy_to
from gradgauge.core.tensors import storage_bytes
from gradgauge.devices import open_device
from gradgauge.engine import open_driver
from gradgauge.execution import turns
from gradgauge.metrics import memory, timing
from gradgauge.subjects.driver import Prepared
from support import checks_on, failures, randn


def test_peak_memory_is_exact_and_sees_temporaries():
    def work():
        torch.empty(1000, dtype=torch.uint8)
        both = [torch.empty(600, dtype=torch.uint8), torch.empty(700, dtype=torch.uint8)]
        return both[0]

    assert [memory.peak_bytes(work, open_device("cpu")) for _ in range(2)] == [1300, 1300]


def test_freeing_an_earlier_block_hides_nothing():
    kept = []

    def work():
        kept.clear()
        kept.append(torch.empty(500, dtype=torch.uint8))

    assert [memory.peak_bytes(work, open_device("cpu")) for _ in range(2)] == [500, 500]


def test_state_counts_shared_storage_once():
    flat = torch.empty(100)
    assert storage_bytes([{"a": flat[:10], "step": 3}, {"a": flat[10:]}]) == 400


def test_the_timer_batches_interleaves_and_keeps_set_up_off_the_clock(monkeypatch):
    now, order = [0.0], []

    def call(name, seconds):
        def run():
            now[0] += seconds

        def refresh():
            now[0] += 100
            order.append(name)

        return Prepared(run, refresh)

    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])
    timers = {
        "short": timing.Timer(call("short", 2**-10), open_device("cpu")),
        "long": timing.Timer(call("long", 1), open_device("cpu")),
    }
    order.clear()
    timing.Budget(seconds=0)(timers)
    assert (timers["short"].calls, timers["long"].calls) == (6, 1)
    assert (timers["short"].samples, timers["long"].samples) == ([2**-10] * 7, [1] * 7)
    assert {tuple(order[i : i + 2]) for i in range(1, 13, 2)} == {
        ("short", "long"),
        ("long", "short"),
    }


@pytest.mark.parametrize(
    ("steady", "seconds", "rounds"),
    [
        (1e-3, [1e-3], 7),
        (1e-3, [1e-3, 5e-3, *[1e-3] * 58], 9),  # Nine rounds leave one outlier out.
        (0.1, [0.02, 0.2], 10),  # A second for each is the most.
        (0.02, [1e-3, 9e-3], 7),  # The interval is wide, but the faster one is known.
    ],
)
def test_a_budget_is_stretched_while_a_ratio_is_too_noisy(steady, seconds, rounds):
    def timer(readings):
        made = timing.Timer(Prepared(lambda: None, reading=lambda: 0.01), open_device("cpu"))
        made.call = replace(made.call, reading=itertools.cycle(readings).__next__)
        return made

    timers = {"steady": timer([steady]), "other": timer(seconds)}
    timing.Budget(seconds=0)(timers)
    assert [len(each.samples) for each in timers.values()] == [rounds] * 2


@pytest.mark.parametrize(("count", "interval"), [(7, (1, 7)), (20, (6, 15)), (60, (22, 39))])
def test_the_interval_has_the_tabulated_order_statistics(count, interval):
    assert timing.median_interval(list(range(1, count + 1))) == ((count + 1) / 2, *interval)


def test_timed_optimizer_steps_stay_in_the_normal_range():
    inputs = {"weights": [randn(200)], "grads": [randn(200, seed=1)]}
    routine = replace(rmsprop, workloads=[Workload("w", lambda _: inputs, {"centered": True})])
    call = open_driver(routine, Setting("rmsprop", "w", "float32", "cpu", 1)).prepare(
        routine.variant("torch")
    )
    timer = timing.Timer(call, open_device("cpu"))
    timer.calls = 100
    timing.Budget(seconds=math.inf)({"torch": timer})
    optimizer, _ = call.state()
    (state,) = optimizer.state.values()
    assert state["step"] > 6000
    assert (state["square_avg"] - state["grad_avg"] ** 2 > 1e-30).all()


def test_a_wrong_step_is_not_hidden_by_large_weights():
    def slightly_fast(params):
        return torch.optim.RMSprop(params, lr=0.01 * 1.001)

    routine = replace(rmsprop, variants=[*rmsprop.variants, Variant("off", slightly_fast)])
    inputs = {"weights": [100 * randn(1000)], "grads": [randn(1000, seed=1)]}
    assert not failures(checks_on(routine, inputs, variant="torch"))
    assert failures(checks_on(routine, inputs, variant="off"))


@pytest.mark.parametrize(
    ("fault", "quantity"),
    [
        (
            lambda right, logits: right + 1e-3 * (logits - logits.detach()).sum(-1),
            "gradient of logits",
        ),
        (
            lambda right, logits: right.detach() + (right - right.detach()).flip(0),
            "gradient of logits",
        ),
        (lambda right, logits: right.bfloat16(), "dtype and device"),
    ],
)
def test_a_right_value_does_not_cover_for_the_rest(fault, quantity):
    wrong = Variant("wrong", lambda logits: fault(entropy.oracle(logits), logits))
    checks = checks_on(replace(entropy, variants=[wrong]), {"logits": randn(8, 5)}, variant="wrong")
    assert [check.quantity for check in checks if not check.passed] == [quantity]


def test_copies_keep_their_strides():
    view = randn(6, 8)[::2, 1::3].T
    copy = copy_to(view, torch.bfloat16, "cpu")
    assert copy.stride() == view.stride()
    assert torch.equal(copy, view.bfloat16())


@pytest.mark.parametrize("zero_grad", ["", "to_none"])
def test_after_zero_grad_every_timed_step_has_new_gradient_tensors(zero_grad):
    seen = []

    class Watching(torch.optim.SGD):
        def step(self):
            seen.append(self.param_groups[0]["params"][0].grad)

    inputs = {"weights": [randn(3)], "grads": [randn(3)]}
    workload = Workload("w", lambda _: inputs, scenario=Scenario(zero_grad=zero_grad))
    driver = open_driver(
        replace(rmsprop, workloads=[workload]), Setting("rmsprop", "w", "float32", "cpu", 1), 0
    )
    timer = timing.Timer(driver.prepare(Variant("watching", Watching)), driver.device)
    timer.sample()
    turns.sample(timer, 3)
    turns.in_a_row(timer, 3)
    assert len(set(map(id, seen))) == (len(seen) if zero_grad else 1)
