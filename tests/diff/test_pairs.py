"""Whole trainings that are the same, and ones that part at a known place."""

import runpy
import sys
from functools import cache

import pytest
import torch
from studies.diff.changes import DIFFERENT, HARMLESS
from studies.diff.pairs import record

import gradgauge
from support import FIXTURES

SCRIPT = FIXTURES / "training.py"
LINES = SCRIPT.read_text().splitlines()


@pytest.fixture(scope="module")
def trusted(tmp_path_factory):
    return cache(
        lambda kind, change="": record(tmp_path_factory.mktemp("x") / "a", kind, 0, change)
    )


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    @cache
    def run(change):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "argv", ["training.py", change])
            with gradgauge.record(tmp_path_factory.mktemp(change)) as recording:
                runpy.run_path(str(SCRIPT))
        return recording

    return run


@pytest.mark.parametrize(
    "change", ["accumulated", "fused_attention", "fused_optimizer", "checkpointed", "loss_scaled"]
)
def test_a_harmless_change_of_the_script(scripted, change):
    found = gradgauge.diff(scripted("none"), scripted(change))
    assert found.status == 0, found
    assert "less accurately" not in found.summary


@pytest.mark.parametrize(
    ("change", "step", "stage", "source", "words"),
    [
        ("mean_of_means", 1, "loss", "cross_entropy", "weight of each part"),
        ("never_unscaled", 1, "clipping or scaling", "clip_grad", "every gradient is 1,024 times"),
        ("clips_each_group", 2, "clipping or scaling", "clip_grad", "2 groups"),
        ("no_zero_grad", 2, "gradient", "backward", "zero_grad"),
        ("early_schedule", 1, "rate", "optimizer.step", "the rate is one step ahead"),
        ("frozen", 1, "gradient", "optimizer.step", "blocks.0.up.weight"),
        ("tanh_gelu", 1, "module output", "F.gelu", "the input of Model.blocks.0.down"),
        ("nan_data", 2, "batch", "torch.nan", "args[1]"),
        ("nan_checkpoint", 1, "initial weights", "", "blocks.1.up.weight"),
    ],
)
def test_a_fault_of_the_script(scripted, change, step, stage, source, words):
    found = gradgauge.diff(scripted("none"), scripted(change))
    assert (found.status, found.first.step, found.first.stage) == (1, step, stage), found
    assert words in str(found)
    assert source in LINES[int(found.first.lines[1].rpartition(":")[2]) - 1]
    assert sum(place.is_first for place in found.places) == 1


@pytest.mark.parametrize(
    ("kind", "change"),
    [("text", change) for change in HARMLESS["text"]]
    + [("image", change) for change in ("accumulated", "channels_last", "autocast")],
)
def test_a_harmless_change_with_dropout(trusted, tmp_path, kind, change):
    found = gradgauge.diff(trusted(kind), record(tmp_path / "b", kind, 0, change))
    assert found.status == 0, found


@pytest.mark.parametrize("change", DIFFERENT)
def test_a_fault_is_named_first(trusted, tmp_path, change):
    found = gradgauge.diff(trusted("text"), record(tmp_path / "b", "text", 0, change))
    stage, words = DIFFERENT[change]
    assert (found.verdict, found.first.stage) == ("different", stage), found
    assert words in str(found)
    assert found.first.size > found.first.allowed


@pytest.mark.parametrize("shared", ["autocast", "bfloat16", "unseen_optimizer", "unseen_kernel"])
@pytest.mark.parametrize("change", ["tanh_gelu", "wrong_backward", "other_eps"])
def test_a_small_fault_shows_beside_coarse_or_hidden_arithmetic(trusted, tmp_path, shared, change):
    b = record(tmp_path / "b", "text", 0, f"{shared}+{change}")
    found = gradgauge.diff(trusted("text", shared), b)
    assert (found.verdict, found.first.stage) == ("different", DIFFERENT[change][0]), found


class ScaledSGD(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight -= self.defaults["lr"] * self.factor * weight.grad


def with_a_gain(gain, rate):
    for name, factor in (("a", 1), ("b", 1 + gain)):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.LayerNorm(512), torch.nn.Linear(512, 4))
        optimizer, batch = ScaledSGD(model.parameters(), rate), torch.randn(2, 512)
        optimizer.factor = factor
        with gradgauge.record(name):
            for _ in range(3):
                optimizer.zero_grad()
                (model(batch) - 1).square().mean().backward()
                optimizer.step()
    return gradgauge.diff("a", "b")


@pytest.mark.parametrize("gain", [1.5e-5, 4e-5])
def test_a_gain_that_an_update_may_have_is_no_fault_of_a_later_step(gain):
    found = with_a_gain(gain, rate=0.01)
    assert found.status == 0, found


def test_a_gain_that_fails_is_shown_beside_the_limit_that_it_is_over():
    first = with_a_gain(5.2e-5, rate=1.0).first
    assert (first.step, first.stage) == (1, "update")
    assert first.allowed < first.size == pytest.approx(5.2e-5, rel=1e-3)


def test_autocast_is_the_same_formula_with_more_error_either_way_round(trusted):
    a, b = trusted("text"), trusted("text", "autocast")
    forward, backward = gradgauge.diff(a, b), gradgauge.diff(b, a)
    assert (forward.status, backward.status) == (0, 0)
    assert 2**12 < forward.error_ratio < 2**17
    assert backward.error_ratio == pytest.approx(1 / forward.error_ratio)
    assert "times less accurately. That is the rounding of bfloat16" in forward.summary
    assert "blocks.0.qkv" in forward.summary


def test_a_module_that_is_called_in_two_dtypes_may_have_the_error_of_the_coarser():
    for name, narrow in (("a", False), ("b", True)):
        torch.manual_seed(0)
        generator, critic = torch.nn.Linear(8, 16), torch.nn.Linear(16, 1)
        optimizer = torch.optim.SGD([*generator.parameters(), *critic.parameters()])
        with gradgauge.record(name, steps=1):
            with torch.autocast("cpu", enabled=narrow):
                real, fake = critic(torch.randn(32, 16)), critic(generator(torch.randn(32, 8)))
            (fake.float() - real.float()).square().mean().backward()
            optimizer.step()
    found = gradgauge.diff("a", "b")
    assert found.status == 0, found


@pytest.mark.parametrize(
    ("dtypes", "autocast"), [(("float32", "float64"), False), (("float32", "bfloat16"), True)]
)
def test_the_dtype_of_the_weights_explains_an_error(dtypes, autocast):
    class Model(torch.nn.Sequential):
        def forward(self, x):
            return super().forward(x + torch.arange(16.0).mul(1e-3).sin().to(x))

    for name in dtypes:
        dtype = getattr(torch, name)
        with gradgauge.record(name, steps=1):
            torch.manual_seed(0)
            layers = (torch.nn.Linear(16, 16), torch.nn.LayerNorm(16), torch.nn.Linear(16, 1))
            model = Model(*layers).to(dtype)
            optimizer = torch.optim.SGD(model.parameters(), 1e-4)
            with torch.autocast("cpu", enabled=autocast):
                model(torch.randn(32, 16).to(dtype)).float().square().mean().backward()
            optimizer.step()
    found = gradgauge.diff(*dtypes)
    assert found.status == 0, found


def test_health(trusted, scripted):
    healthy, narrow = trusted("text").health, trusted("text", "bfloat16").health
    assert (healthy.without_gradient, healthy.never_move) == ([], [])
    assert healthy.lost_updates < 0.01 < 0.3 < narrow.lost_updates
    assert "Text.blocks.0.norm.weight" in narrow.never_move
    assert "Text.embed.weight" in trusted("text", "detached").health.without_gradient
    assert scripted("frozen").health.never_move == ["Model.blocks.0.up.weight"]


@pytest.mark.parametrize(("scale", "least", "most"), [(1.0, 0.9, 1), (2.0**24, 0, 0.01)])
def test_gradients_that_underflow_float16(scale, least, most):
    model = torch.nn.Linear(32, 32)
    optimizer = torch.optim.SGD(model.parameters())
    with gradgauge.record("a", steps=1) as recording:
        with torch.autocast("cpu", torch.float16):
            loss = 1e-7 * model(torch.randn(8, 32)).float().square().mean()
        (scale * loss).backward()
        optimizer.step()
    assert recording.health.uses_float16
    assert least <= recording.health.float16_underflow <= most
