"""What the twin can follow, and the verdicts where chance or precision comes in."""

import pytest
import torch
from studies.diff.changes import train
from torch import nn
from torch.nn import functional
from torch.optim.optimizer import register_optimizer_step_post_hook

import gradgauge
from gradgauge.training.recording import sketches


def loop(model, optimizer=None, parts=1, inputs=lambda: torch.randn(8, 6, 16), steps=2):
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        for x in inputs().chunk(parts):
            (model(x).square().mean() / parts).backward()
        optimizer.step()


class Around(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(16, 16), middle, nn.Linear(16, 16)

    def forward(self, x):
        found = self.middle(self.first(x))
        return self.last(found[0] if isinstance(found, tuple) else found)


def rotated(x):
    turn = torch.polar(torch.ones(8), torch.arange(8.0))
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (8, 2))) * turn).flatten(-2)


def routed(x):
    result, chosen = torch.zeros_like(x), x[..., 0] > 0
    result[chosen] = x[chosen].tanh()
    return result + x.topk(3).values.sum(-1, keepdim=True)


def in_pieces(x):
    result = x.new_empty(x.shape)
    result[..., :8], result[..., 8:] = x[..., 8:].sin(), x[..., :8] * torch.exp(x[..., :8].detach())
    return result.mul_(torch.arange(16) / 3)


MIDDLES = {
    "complex": lambda: rotated,
    "fft": lambda: lambda x: torch.fft.irfft(torch.fft.rfft(x).conj()),
    "masks": lambda: routed,
    "in pieces": lambda: in_pieces,
    "transformer": lambda: nn.TransformerEncoderLayer(16, 2, 32, batch_first=True),
    "gru": lambda: nn.GRU(16, 16, 2, batch_first=True),
    "lazy": lambda: nn.LazyLinear(16),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(16, 16)),
    "rms norm": lambda: nn.RMSNorm(16),
}


@pytest.mark.parametrize("name", MIDDLES)
def test_the_twins_agree_to_many_digits(compared, name):
    found = compared(lambda b: loop(Around(MIDDLES[name]()), parts=1 + b))
    assert found.passed, found
    assert max(place.distance for place in found.places if place.kind == "applied") < 1e-11
    assert 0 < max(place.error_b for place in found.places if place.kind == "output") < 1e-4


@pytest.mark.parametrize("name", ["SGD", "Adafactor", "RMSprop", "NAdam", "ASGD", "Rprop"])
def test_optimizers_with_and_without_foreach(compared, name):
    def run(b):
        model = Around(nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True))
        loop(model, getattr(torch.optim, name)(model.parameters(), foreach=b), parts=1 + b)

    assert (found := compared(run)).passed, found


def test_a_closure_makes_the_gradients_within_the_step(compared):
    def run(b, gain=1.0):
        model, x = Around(torch.tanh), torch.randn(8, 16)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def closure():
            optimizer.zero_grad()
            (model(x).square().mean() * (gain if b else 1)).backward()

        for _ in range(2):
            optimizer.step(closure) if b else (closure(), optimizer.step())

    assert compared(run).passed
    assert compared(lambda b: run(b, 0.5)).first.stage == "loss"


def test_a_scale_that_the_rate_makes_up_for_is_the_same_training(compared):
    def run(b):
        model = Around(torch.tanh)
        optimizer = torch.optim.SGD(model.parameters(), 0.1 / 4**b)
        loop(lambda x: 2**b * model(x), optimizer)

    assert (found := compared(run)).passed, found


def test_freezing_in_either_way_is_the_same(compared):
    def run(b):
        model = Around(torch.tanh)
        model.first.requires_grad_(b)
        groups = [
            {"params": model.last.parameters()},
            {"params": model.first.parameters(), "lr": 0},
        ]
        loop(model, torch.optim.Adam(groups))

    assert (found := compared(run)).passed, found


def test_weights_that_were_rounded_before_the_recording():
    for name, dtype in (("a", torch.float32), ("b", torch.bfloat16)):
        torch.manual_seed(0)
        model = Around(torch.tanh).to(dtype).float().to(dtype)
        with gradgauge.record(name, steps=2):
            optimizer = torch.optim.SGD(model.parameters(), 0.5)
            loop(model, optimizer, inputs=lambda: torch.randn(64, 16).to(dtype))  # noqa: B023
    found = gradgauge.diff("a", "b")
    assert found.passed, found
    assert "starts from values in float32 and one in bfloat16" in found.notes[0]


def test_the_running_statistics_of_a_batch_norm(compared):
    found = compared(lambda b: loop(Around(nn.BatchNorm1d(6, momentum=0.1 + 0.1 * b))))
    assert (found.first.stage, found.first.name) == ("buffer", "Around.middle.running_mean")
    found = compared(lambda b: loop(Around(nn.BatchNorm1d(6)), parts=1 + b))
    assert found.first.name == "the output of Around.middle"


def test_a_sparse_gradient_is_the_same_as_a_dense_one(compared):
    def run(b):
        model = nn.Sequential(nn.Embedding(50, 16, sparse=b), Around(torch.tanh))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        loop(model, optimizer, inputs=lambda: torch.randint(50, (8, 6)))

    assert (found := compared(run)).passed, found


@pytest.mark.parametrize(
    "noisy",
    [
        lambda x: x + torch.randn_like(x) * torch.rand_like(x),
        lambda x: functional.dropout(x.transpose(0, 1), 0.5).transpose(0, 1),
    ],
)
def test_chance_is_no_difference(compared, noisy):
    found = compared(lambda b: loop(Around(noisy), parts=1 + b))
    assert found.status == 2, found
    assert "the same random numbers at" in found.summary
    assert compared(lambda b: loop(Around(noisy))).passed


def test_chance_is_no_difference_before_a_layer_that_starts_at_zero(compared):
    class Forked(Around):
        def forward(self, x):
            h = self.middle(self.first(x))
            return self.last(h) + h

    def run(b):
        model = Forked(lambda x: functional.dropout(x.transpose(0, 1), 0.5).transpose(0, 1))
        nn.init.zeros_(model.last.weight)
        loop(model, parts=1 + b)

    assert (found := compared(run)).status == 2, found


def test_attention_gets_one_mask_whether_or_not_its_heads_are_folded_into_the_batch(compared):
    def run(b):
        attention = nn.MultiheadAttention(16, 4, 0.2, batch_first=True)
        model = Around(lambda x: attention(x, x, x, need_weights=b))
        model.attention = attention
        loop(model, parts=1 + b)

    assert (found := compared(run)).passed, found


@pytest.mark.parametrize("axis", [1, 2, 3])
def test_images_that_are_flipped_part_at_the_batch(compared, axis):
    def run(b):
        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh())
        loop(model, inputs=lambda: torch.randn(8, 3, 8, 8).flip([axis] * b))

    assert (found := compared(run)).first.stage == "batch", found


def test_noise_that_is_added_to_each_micro_batch_is_chance_too(compared):
    def run(b):
        model = Around(torch.tanh)
        optimizer = torch.optim.AdamW(model.parameters())
        loop(lambda x: model(x * torch.rand_like(x) + torch.randn_like(x)), optimizer, 1 + b)

    assert (found := compared(run)).status == 2, found


def test_dropout_keeps_its_rate_and_differs_between_samples_and_steps():
    model, masks = Around(nn.Dropout(0.25)), []
    model.middle.register_forward_hook(lambda module, args, output: masks.append(output != 0))
    with gradgauge.record("a", steps=2):
        loop(model, inputs=lambda: torch.ones(2, 2000, 16))
    first, second = (each.flatten(1).float() for each in masks)
    rows = torch.cat([first, second, first.roll(1, 1), first.roll(16, 1)])
    assert (rows.mean(1) - 0.75).abs().max() < 0.01
    assert rows.corrcoef().fill_diagonal_(0).abs().max() < 0.03
    assert torch.initial_seed() == 0


def test_without_dropout_the_run_keeps_its_bits():
    def run():
        train("text", 0, ["in_eval_mode", "autocast"])
        return torch.get_rng_state()

    seen = []
    with register_optimizer_step_post_hook(
        lambda optimizer, *_: seen.append(optimizer.param_groups[0]["params"][0].detach().clone())
    ):
        plain = run()
        with gradgauge.record("a"):
            assert torch.equal(run(), plain)
    assert torch.equal(seen[2], seen[5])


@pytest.mark.parametrize("operation", ["tanh", "tanh_backward"])
def test_a_kernel_with_more_error_than_its_dtype_explains(compared, operation):
    right = {
        "tanh": lambda x: 2 * (2 * x).sigmoid() - 1,
        "tanh_backward": lambda g, y: g - g * y * y,
    }

    def wrong(*args):
        exact = right[operation](*args)
        return exact.half().float() if exact.dtype == torch.float32 else exact

    def run(b):
        with torch.library._scoped_library("aten", "IMPL") as library:
            if b:
                library.impl(operation, wrong, "CPU", allow_override=True)
            loop(Around(nn.Tanh()))

    found = compared(run)
    assert (found.verdict, found.status) == ("inaccurate", 1)
    assert "b computes the same as a" in found.summary
    assert 100 < found.error_ratio < 1e4
    place = {"tanh": "the output of", "tanh_backward": "the gradient at the input of"}[operation]
    assert found.first.name == f"{place} Around.middle"
    assert compared(run, known=f"aten.{operation}").verdict != "inaccurate"


def test_a_step_that_gradscaler_skips_cannot_be_compared(compared):
    def run(b):
        model, scaler = Around(torch.tanh), torch.amp.GradScaler("cpu", 2.0**24, 2, 2.0**-14, 9, b)
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                scaler.scale(model(torch.randn(8, 16)).float().square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()

    assert "GradScaler found an overflow in b" in compared(run).summary


def test_a_resumed_run_is_compared_with_the_later_steps_of_a_whole_one():
    def start(steps):
        torch.manual_seed(0)
        model = Around(torch.tanh)
        loop(model, optimizer := torch.optim.Adam(model.parameters()), steps=steps)
        return model, optimizer

    with gradgauge.record("whole", steps="3-4"):
        start(4)
    for name, steps in (("kept", 2), ("lost", 2), ("early", 1)):
        model, optimizer = start(steps)
        with gradgauge.record(name, steps=2):
            loop(model, None if name == "lost" else optimizer)
    assert gradgauge.diff("whole", "kept").passed
    assert "Its count of steps is 2 in whole and 0 in lost" in str(gradgauge.diff("whole", "lost"))
    assert "before the recorded steps" in gradgauge.diff("whole", "early").summary


@pytest.mark.parametrize(("gain", "status"), [(1 + 5e-7, 0), (1 + 2e-6, 1)])
def test_the_smallest_fault_in_a_gradient(compared, gain, status):
    def run(b):
        model = Around(torch.tanh)
        model.last.weight.register_hook(lambda gradient: gradient * (gain if b else 1))
        loop(model, torch.optim.SGD(model.parameters(), 0.1))

    assert compared(run).status == status


def test_a_sketch_keeps_distances_and_misses_no_element():
    x = torch.randn(200_001)
    for difference in (torch.randn(200_001), torch.ones(200_001), torch.eye(1, 200_001)[0].flip(0)):
        found = (sketches.sketch(x + difference) - sketches.sketch(x)).norm() / difference.norm()
        assert 0.6 < found < 1.4
