"""Which operation an audit blames, and that it blames no right one."""

import math
from pathlib import Path

import pytest
import torch
from studies.audit.faults import FAULTS, changing, replace_kernel, scaled, skipping_the_last
from tiny_models import build, train
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from gradgauge.reproducing.saved_case import read_case

plants_kernels = pytest.mark.skipif(torch.__version__ < "2.9", reason="it needs get_kernel")
_LAYER_NORM = "aten.native_layer_norm_backward"


@pytest.fixture
def plant():
    kept = []
    yield kept.append
    for each in kept:
        getattr(each, "_destroy", lambda: None)()


@plants_kernels
@pytest.mark.parametrize("title", FAULTS)
def test_a_planted_fault_alone_is_named_and_saved_small(audited, plant, title):
    fault = FAULTS[title]
    model, batch, optimizer = build(fault.model)
    plant(fault.plant(model, "cpu"))
    with audited(last=1) as found:
        train(model, batch, optimizer, autocast=fault.mode == "autocast")
    assert found.failures == [fault.culprit]
    path = Path(found.results[0].saved_case)
    assert path.stat().st_size < 200_000
    assert not found.runs[-1].environment["notes"]  # So the saved case has failed again.
    assert read_case(path).routine == fault.culprit
    assert path.parent.name == "cases"


@pytest.mark.parametrize("kind", ["gpt", "resnet"])
@pytest.mark.parametrize("mode", ["float32", "autocast", "bfloat16"])
def test_right_training_passes_and_keeps_its_bits(audited, kind, mode):
    def run():
        torch.manual_seed(1)
        model, batch, optimizer = build(kind)
        if mode == "bfloat16":
            model, batch = model.bfloat16(), batch.bfloat16() if kind == "resnet" else batch
        train(model, batch, optimizer, steps=4, autocast=mode == "autocast")
        return [*model.state_dict().values(), torch.get_rng_state()]

    with audited() as found:
        watched = run()
    assert all(map(torch.equal, watched, run()))
    # The next test shows that this one is torch's fault.
    assert set(found.failures) <= ({_LAYER_NORM} if mode == "bfloat16" else set())
    checked = [result for result in found.results if result.status == "ok"]
    assert {r.site["phase"] for r in checked} == {"forward", "backward", "optimizer"}
    assert max(r.site["step"] for r in found.results) <= 3


def test_torchs_layer_norm_fails_where_it_sums_its_gradients_in_bfloat16(audited):
    layer = nn.LayerNorm(32).bfloat16()
    x, upstream = torch.randn(2, 2048, 32).bfloat16()
    with audited() as found:
        layer(x).backward(upstream)
    right = upstream.double().sum(0)
    error = (layer.bias.grad - right).norm() / right.norm()
    assert found.failures == [_LAYER_NORM] * bool(error > torch.finfo(torch.bfloat16).eps)


@plants_kernels
def test_a_backward_call_has_the_module_and_line_of_its_forward_call(audited, plant):
    plant(replace_kernel("native_layer_norm_backward", scaled(1.001)))
    with audited(last=1) as found:
        train(*build("gpt"))
    site, (file, line) = found.results[0].site, found.results[0].location.rsplit(":", 1)
    assert (site["phase"], site["module"]) == ("backward", "Language.norm")
    assert "self.norm(" in Path(file).read_text().splitlines()[int(line) - 1]
    assert site["shapes"].startswith("float32[4, 16, 32], float32[4, 16, 32]")
    assert site["msprobe_grade"] == "below L0"
    assert {r.site["module"] for r in found.of("aten.addcdiv_")} >= {"Language.up.weight"}


@plants_kernels
def test_a_mask_hides_no_error_beside_it(audited, plant):
    mask = torch.full((8, 8), torch.finfo(torch.float32).min).triu(1)
    plant(replace_kernel("addmm", changing(lambda x: x.where(x < -1e30, x * 1.001))))
    with audited() as found:
        mask.addmm(torch.randn(8, 8), torch.randn(8, 8))
    assert found.failures == ["aten.addmm"]


@plants_kernels
def test_only_the_chosen_steps_are_watched(audited, plant):
    parts = build("gpt")
    with audited(first=3, last=4) as found:
        plant(library := replace_kernel("tanh", scaled(1.01)))
        train(*parts, steps=2)
        library._destroy()
        train(*parts, steps=2)
        plant(replace_kernel("tanh", scaled(1.01)))
        train(*parts)
    assert not found.failures
    assert {result.site["step"] for result in found.results} == {3, 4}


def test_two_optimizers_make_one_step(audited):
    a, b = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(5))
    optimizers = torch.optim.SGD([a]), torch.optim.SGD([b])
    with audited() as found:
        for _ in range(5):
            (a.sum() + b.sum()).backward()
            for optimizer in optimizers:
                optimizer.step()
    updates = [r for r in found.of("aten.add_") if r.site["phase"] == "optimizer"]
    assert [r.site["calls"] for r in updates] == [3, 3]


def entropy(p):
    return -(p * p.log()).sum()


NOT_FINITE = {
    "aten.div": lambda x: (x - x) / (x - x).std(),
    "aten.log": lambda x: x.log().exp().sum(),
    "aten.exp": lambda x: (1000 * x).exp() / (1000 * x).exp().sum(),
    "aten._to_copy": lambda x: (1e6 * x).half().float().softmax(0),
    "aten.mul": lambda x: entropy(x.relu()),
    "aten._softmax": lambda x: x.masked_fill(x < 9, -math.inf).softmax(0),
}


@pytest.mark.parametrize("culprit", NOT_FINITE)
def test_the_first_maker_of_nan_or_overflow_alone_is_blamed(audited, culprit):
    x = nn.Parameter(torch.randn(8))
    optimizer = torch.optim.Adam([x])
    with audited() as found:
        for _ in range(3):
            NOT_FINITE[culprit](x).sum().backward()
            optimizer.step()
    assert found.failures == [culprit]
    assert sum(result.status == "failed" for result in found.results) == 1


def test_nan_from_infinity_names_where_the_infinity_was_made(audited):
    with audited() as found:
        entropy(torch.tensor([0.0, 1.0]))
    assert "aten.log at " in found.results[0].decisive_check.remark


def test_nan_is_found_in_a_repeat_that_is_not_replayed(audited):
    x = torch.ones(1 << 21)
    with audited() as found:
        for _ in range(3):
            x.sub_(0.4).sqrt_().square_()
    assert found.failures == ["aten.sqrt_"]
    assert found.runs[-1].environment["audit"]["repeats"]


def masked_attention(x, mask):
    scores = (x @ x.T).bfloat16() + mask.bfloat16()
    return (scores + mask.bfloat16()).softmax(-1)


def masked_entropy(x):
    logs = x.masked_fill(x < 0, -math.inf).log_softmax(0).detach()
    return x * (logs.exp() * logs).nan_to_num(0)


_CAUSAL = torch.ones(8, 8).triu(1).bool()
RIGHT = {
    "-inf mask": lambda x: masked_attention(x, torch.zeros(8, 8).masked_fill(_CAUSAL, -math.inf)),
    "lowest mask": lambda x: masked_attention(x, _CAUSAL * torch.finfo(torch.float32).min),
    "discarded 0 x inf": masked_entropy,
    "ties": lambda x: functional.max_pool2d(x.relu()[None], 2) + x.round().topk(4)[0][:4],
    "cancelling sum": lambda x: (x.repeat(512, 1) - x.mean(0)).sum(0),
    "factors": lambda x: (
        torch.linalg.eigh(x @ x.T)[1].square() + torch.linalg.svd(x)[1] + torch.linalg.qr(x)[0]
    ),
    "checkpoint": lambda x: checkpoint(nn.Linear(8, 8), x, use_reentrant=True),
    "recomputation": lambda x: checkpoint(torch.tanh, x, use_reentrant=False),
    "recurrent": lambda x: nn.LSTM(8, 8)(x)[0],
    "complex": lambda x: torch.fft.rfft(x).abs(),
    "sparse": lambda x: x * nn.Embedding(9, 8, sparse=True)(torch.arange(8)),
    "uninitialised": lambda x: torch.empty(8, 8).half().copy_(x),
    "repeated index": lambda x: x.bfloat16()[torch.zeros(500).long()] * torch.rand(500, 1),
    "vmap": lambda x: torch.func.vmap(torch.func.grad(lambda row: row.sin().sum()))(x),
    "compiled": lambda x: torch.compile(torch.sin, backend="eager", fullgraph=True)(x),
    "equal terms": lambda x: functional.adaptive_avg_pool2d(
        nn.ConvTranspose2d(1, 4, 2, 2)(x.repeat(4, 1, 5, 5)), 1
    ),
}


@pytest.mark.parametrize("name", RIGHT)
def test_no_false_alarm(audited, name):
    x = torch.randn(8, 8, requires_grad=True)
    with audited() as found:
        RIGHT[name](x).square().sum().backward()
    assert not found.failures
    assert any(result.status == "ok" for result in found.results)


@pytest.mark.parametrize("name", ["Adam", "AdamW", "SGD", "Adagrad"])
@pytest.mark.parametrize("form", ["foreach", "fused"])
def test_foreach_and_fused_optimizers_are_checked_for_each_tensor(audited, name, form):
    model, batch, _ = build("resnet")
    with audited() as found:
        train(model, batch, getattr(torch.optim, name)(model.parameters(), **{form: True}), 3)
    steps = [r for r in found.results if f"_{form}_" in r.setting.routine and r.status == "ok"]
    assert not found.failures
    assert {r.site["module"] for r in steps} >= {f"Image.{n}" for n, _ in model.named_parameters()}


def test_gradscaler_may_overflow_on_purpose(audited):
    layer, scaler = nn.Linear(8, 8), torch.amp.GradScaler("cpu", init_scale=2.0**18)
    optimizer = torch.optim.SGD(layer.parameters())
    with audited(last=1) as found:
        for _ in range(12):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = layer(torch.randn(4, 8)).float().sum()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    assert not found.failures
    assert any("GradScaler" in str(c.remark) for r in found.results for c in r.checks)


def test_what_cannot_be_replayed_is_unchecked(audited):
    with audited() as found:
        torch.rand(4).double().exp()
        torch.eye(3).to_sparse()
    reasons = {r.setting.routine: r.reason for r in found.results if r.status == "unchecked"}
    assert "random" in reasons["aten.rand"]
    assert "same kernel" in reasons["aten.exp"]
    assert "sparse" in reasons["aten._to_sparse"]


def test_a_forked_data_loader_is_left_alone(audited):
    data = torch.utils.data.TensorDataset(torch.randn(8, 3))
    with audited() as found:
        total = sum(x.sum() for (x,) in torch.utils.data.DataLoader(data, 4, num_workers=1))
    assert torch.allclose(total, data.tensors[0].sum(), atol=1e-5)
    assert not found.of("aten.stack")


@plants_kernels
def test_a_wrong_kernel_is_named_before_the_nan_that_it_causes(audited, plant):
    plant(replace_kernel("tanh", scaled(1.5)))
    with audited() as found:
        torch.tensor([0.1, 3.0]).tanh().atanh()
    assert found.failures == ["aten.tanh", "aten.atanh"]


@plants_kernels
def test_a_lost_foreach_update_of_a_few_roundings_is_seen(audited, plant):
    weights = [torch.randn(4), torch.randn(1000)]
    plant(replace_kernel("_foreach_add_.List", skipping_the_last))
    with audited() as found:
        torch._foreach_add_(weights, [each.clone() for each in weights], alpha=-1e-6)
    assert found.failures == ["aten._foreach_add_"]
