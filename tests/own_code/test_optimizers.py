"""Any optimizer: its faults are found with no option given, and right ones pass."""

import re
import time
from dataclasses import replace
from functools import partial

import pytest
import torch
from tests.own_code import more_optimizers as more
from tests.own_code import sample_optimizers as sample

from gradgauge import UsageError, Workload, assert_accurate, measure, optimizer_routine
from support import verified

pytestmark = pytest.mark.filterwarnings("ignore:(unchecked|warning):")
SHORT = ["[!os]*", "ordinary", "ordinary_[wms]*", "one_*", "s[!t]*", "steady"]


def failure(optimizer, workload, against=None, **options):
    with pytest.raises(AssertionError) as raised:
        assert_accurate(optimizer_routine(optimizer, against=against, **options), workload=workload)
    return str(raised.value)


@pytest.mark.parametrize(
    ("optimizer", "workload", "words"),
    [
        (sample.EmptyLastTensor, "empty_last", "drift"),
        (sample.StridedGradient, "transposed_gradients", "drift"),
        (sample.StridedParameter, "channels_last", "drift"),
        (sample.FirstGroupsRate, "group_rates", "drift"),
        (sample.DecayWrittenIntoGradient, "with_weight_decay", "gradients: were changed"),
        (sample.DecayIgnored, "with_weight_decay", "drift"),
        (sample.ClosureWithoutGradients, "closure", "with gradients disabled"),
        (sample.CounterCastOnLoad, "resumed", "bfloat16, resumed\n  saving and resuming"),
        (more.FlagsThatClash, "with_amsgrad_and_maximize", "drift"),
    ],
)
def test_faults_against_a_trusted_class(optimizer, workload, words):
    assert words in failure(optimizer, workload, torch.optim.Adam)


@pytest.mark.parametrize(
    ("optimizer", "workload", "words"),
    [
        (sample.EmptyLastTensor, "empty_last", "does not follow its gradient"),
        (sample.StridedGradient, "transposed_gradients", "drift"),
        (sample.StridedParameter, "channels_last", "drift"),
        (sample.FirstGroupsRate, "group_rates", "grouping"),
        (more.SkipsConvolutions, "convolutions", "(16, 8, 3, 3), does not follow"),
        (more.Ascends, "convolutions", "moves uphill"),
        (more.DefaultRate, "ordinary_scheduled", "no effect when a scheduler"),
        (more.OverwritesTheGroupsRates, "group_rates", "grouping"),
        (more.RateSharedOut, "group_empty", "grouping"),
        (more.FirstGroupsDecay, "group_options", "grouping"),
        (more.BlindToNewGroups, "group_added", "grouping"),
        (more.IgnoresOffset, "one_buffer", "drift"),
        (more.Rebinds, "one_buffer", "moved out of the buffer"),
        (more.FullLaunch, "many_tensors", "weights[110]"),
        (more.StopsAtAFrozenWeight, "frozen", "drift"),
        (more.CachedGradients, "zero_grad_to_none", "drift"),
        (more.ScalesItsTensorRate, "tensor_lr", "drift"),
        (more.DividesByTheRate, "ordinary_scheduled", "not finite from step 1"),
        (more.StepsOnOverflow, "grad_scaler", "drift"),
        (more.DropsTheLoss, "closure", "step returned None"),
        (more.UnsavedCounter, "resumed_early", "saving and resuming"),
        (more.WrongKernel, "with_foreach", "drift"),
        (more.EvaluatesElsewhere, "convolutions", "weights after train()"),
        (more.OnlyFloat32AndContiguous, "channels_last", "drift"),
        (more.FewBits, "small_updates", "is biased towards zero"),
        (more.Truncates, "small_updates", "is biased towards zero"),
        (more.SameNoiseEachStep, "small_updates", "is biased in each weight"),
        (more.NormalisesEachShard, "sharded", "sharding: "),
        (more.Ascends, "training", "training loss"),
    ],
)
def test_faults_without_one(optimizer, workload, words):
    assert words in failure(optimizer, workload)


def test_the_right_adam_passes_everything():
    routine = optimizer_routine(sample.Adam, against=torch.optim.Adam)
    assert_accurate(routine)
    assert_accurate(routine, workload=["sharded", "training"])


@pytest.mark.parametrize(
    ("optimizer", "against"),
    [
        (torch.optim.AdamW, None),
        (torch.optim.SparseAdam, None),
        (more.Float32Corrections, torch.optim.Adam),
        (more.ClipsGlobally, None),
        (more.Sharpness, None),
        (more.Averaging, None),
        (more.sorted_by_rank, None),
        (more.OnlyFloat32, None),
    ],
)
def test_right_ones_need_no_wrapper(optimizer, against):
    assert_accurate(optimizer_routine(optimizer, against=against), workload=SHORT)


@pytest.mark.parametrize(
    ("optimizer", "workload"),
    [
        (more.SlowerForVectors, "group_rates"),
        (more.OnlySmallWeights, "many_tensors"),
        (more.InverseRoot, "large"),
    ],
)
def test_unusual_designs_raise_no_false_alarm(optimizer, workload):
    assert verified(optimizer_routine(optimizer), workload, "subject").status in ("ok", "unchecked")


def test_each_kernel_also_runs_in_bfloat16():
    assert "bfloat16, with_foreach_large" in failure(more.KernelSkipsHalves, "with_foreach_*")


def test_lbfgs_and_an_eps_that_follows_the_dtype():
    routine = optimizer_routine(torch.optim.LBFGS)
    assert_accurate(routine, workload=["ordinary", "closure", "resumed_early"])
    assert verified(optimizer_routine(torch.optim.Adafactor), "small", "subject").status == "ok"


def test_an_optimizer_for_matrices_meets_the_convolutions_that_it_takes():
    class Flattening(sample.Adam):
        def move(self, p, update):
            if p.dim() < 2:
                raise ValueError("only matrices")
            p.reshape(len(p), p[0].numel()).sub_(update.flatten(1))

    assert "channels_last" in failure(Flattening, ["ordinary", "channels_last"])
    if torch.__version__ >= "2.9":
        assert_accurate(optimizer_routine(torch.optim.Muon), workload="convolutions")


@pytest.mark.parametrize("optimizer", [more.Stochastic, more.OwnGenerator, more.Kahan])
def test_careful_rounding_passes_and_loses_little(optimizer):
    routine = optimizer_routine(optimizer, against=torch.optim.Adam)
    assert_accurate(routine, workload=["ordinary", "resumed_early"], dtype="bfloat16")
    result, plain = (
        verified(routine, "small_updates", v, "bfloat16") for v in ("subject", "against")
    )
    assert result.status == "ok"
    assert abs(result.metrics["update_lost"].value) < 0.1
    assert result.metrics["update_bias"].value < 0.02
    assert plain.metrics["update_lost"].value == pytest.approx(1)


def test_where_paths_diverge_single_steps_decide():
    class Respelt(more.Rotated):
        def state_dict(self):
            return {"inner": super().state_dict()}

        def load_state_dict(self, state):
            super().load_state_dict(state["inner"])

    regimes = ["ordinary", "large", "heavy_tails"]
    assert_accurate(optimizer_routine(more.Rotated), workload=[*regimes, "steady"])
    for name in regimes:
        assert "single steps" in failure(more.RotatedTooFast, name, more.Rotated)
    result = verified(optimizer_routine(Respelt, against=more.Rotated), "ordinary", "subject")
    assert (result.status, "sends the paths apart" in result.reason) == ("unchecked", True)


def test_the_tolerance_can_be_set():
    options = {"against": partial(torch.optim.Adam, lr=1.01e-3)}
    assert "drift" in failure(sample.Adam, "ordinary", **options)
    assert_accurate(optimizer_routine(sample.Adam, tolerance=0.02, **options), workload="ordinary")
    with pytest.raises(UsageError, match="between 0 and 1"):
        optimizer_routine(sample.Adam, tolerance=5)


def test_options_that_the_user_has_set_stay():
    routine = optimizer_routine(torch.optim.Adam, options={"weight_decay": 0.1})
    names = [workload.name for workload in routine.hard_workloads]
    assert {"with_amsgrad", "with_betas_and_eps", "with_foreach_False"} <= set(names)
    assert not any(re.search("(with|and)_weight_decay|differentiable", name) for name in names)


def costs(optimizer, **options):
    small = {"weights": [torch.zeros(1000)], "grads": [torch.ones(1000)]}
    workloads = [Workload("small", lambda _: small, options)]
    routine = replace(optimizer_routine(optimizer, options=options), workloads=workloads)
    return measure(routine).set_index("metric")


@pytest.mark.parametrize("every", [10, 150])
def test_the_peak_includes_periodic_work(every):
    assert costs(more.Periodic, every=every).value.peak_memory == 100_000_000


def test_the_mean_includes_periodic_work(monkeypatch):
    now = [0.0]

    def clock():
        now[0] += 1e-3
        return now[0]

    monkeypatch.setattr(time, "perf_counter", clock)
    monkeypatch.setattr(time, "sleep", lambda seconds: now.append(now.pop() + seconds))
    table = costs(more.Sleepy, every=25)
    assert table.value.mean_time == pytest.approx(1e-3 + 0.1 / 25)


def test_state_includes_what_a_wrapper_holds_and_costs_need_no_oracle():
    assert costs(more.Slow).value.state_memory == 3 * 4000 + 4
    table = costs(more.OnlyFloat32)
    assert table.value.time > 0
    assert "no oracle" in table.reason.time
