"""Tests that need the stand-in to dispatch as a 910B does, which cannot be undone in a process.

`test_cards.py` runs them in a process of their own.
"""

import gc
import sys
from weakref import WeakSet

import pytest
import torch
from studies.audit.imitation import card, imitate_ascend
from studies.diff.pairs import record
from torch import nn
from torch.nn import functional

import gradgauge
from gradgauge.checkup import sample
from gradgauge.core.torch_internals import TorchDispatchMode, leaves
from gradgauge.devices import open_device
from gradgauge.reports.audit import coverage, doubt


@pytest.fixture(scope="module", autouse=True)
def _card():
    with open_device("npu-standin").in_use(deterministic=False):
        imitate_ascend()
        yield


@pytest.fixture(autouse=True)
def _right_again(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    card.gains.clear()


def train(steps=1, dtype=torch.float32, **options):
    model = sample.Network(torch.ops.npu).to("npu", dtype)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **options)
    for _ in range(steps):
        logits = model(torch.randn(2, 3, 32, 32).to("npu", dtype))
        optimizer.zero_grad()
        functional.cross_entropy(logits.float(), torch.arange(2).to("npu")).backward()
        optimizer.step()


OWN = ["npu_rms_norm", "npu_swiglu", "npu_rotary_mul", "max_pool2d_with_indices", "matmul"]
OWN += [f"{name}_backward" for name in (*OWN, "native_batch_norm")]
OWN += ["npu_fusion_attention", "npu_fusion_attention_grad", "native_batch_norm", "_fused_adamw_"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_right_kernels_pass_and_every_product_is_covered(audited, dtype):
    with audited() as found:
        train(3, dtype, betas=(0.9, 0.9999))
    assert found.failures == [], [r.reason for r in found.results if r.fails_the_run]
    checked = {r.setting.routine.partition(".")[2] for r in found.results if r.status == "ok"}
    assert set(OWN) <= checked
    assert coverage(found.runs[-1].environment["audit"]) == 1


def test_each_wrong_kernel_is_named(audited, monkeypatch):
    monkeypatch.setattr("gradgauge.training.ledger.Ledger.save_failures", lambda *_: [])
    card.gains.update(dict.fromkeys(OWN, 1.001))
    with audited(last=1) as found:
        train(lr=0.1)
    assert {name.partition(".")[2] for name in found.failures} == set(OWN)


def test_fused_adamw_under_gradscaler(audited):
    for gain, failures in ((1, []), (1.01, ["aten._fused_adamw_"])):
        card.gains["_fused_adamw_"], x = gain, torch.randn(64).to("npu").requires_grad_()
        optimizer = torch.optim.AdamW([x], 0.1, fused=True)
        optimizer.grad_scale, optimizer.found_inf = torch.tensor([1024.0, 0]).to("npu")
        with audited() as found:
            (1024 * x.square().sum()).backward()
            optimizer.step()
        assert found.failures == failures
        assert {result.status for result in found.of("aten._fused_adamw_")} != {"unchecked"}


@pytest.mark.parametrize(
    ("layout", "shapes", "options"),
    [
        ("BSH", [(2, 9, 32), (2, 7, 16)], {"atten_mask": torch.rand(9, 7).triu(1) > 0.5}),
        (
            "BSND",
            [(2, 9, 4, 8)] * 2,
            {"atten_mask": torch.ones(16, 16).triu(1) > 0, "sparse_mode": 2},
        ),
        ("TND", [(9, 4, 8)] * 2, {"actual_seq_qlen": [4, 9], "actual_seq_kvlen": [4, 9]}),
    ],
)
def test_the_layouts_of_attention(audited, layout, shapes, options):
    q, k, v = (torch.randn(shapes[n]).to("npu").requires_grad_() for n in (0, 1, 1))
    options = {key: x.to("npu") if torch.is_tensor(x) else x for key, x in options.items()}
    with audited() as found:
        mixed = torch.ops.npu.npu_fusion_attention(q, k, v, 4, layout, scale=0.3, **options)[0]
        mixed.square().sum().backward()
    own = found.of("npu.npu_fusion_attention") + found.of("npu.npu_fusion_attention_grad")
    assert [result.status for result in own] == ["ok", "ok"]


def test_a_broadcast_product_and_an_unsorted_topk(audited):
    x, y = (torch.randn(shape).to("npu").requires_grad_() for shape in ((3, 1, 5, 6), (4, 6, 7)))
    with audited() as found:
        (x @ y @ y[0, 0]).topk(3, sorted=False).values.sum().backward()
    assert {r.status for name in ("topk", "matmul_backward") for r in found.of(f"aten.{name}")} == {
        "ok"
    }


def test_too_little_coverage_is_no_pass(audited):
    q = torch.randn(1, 2, 32, 8).to("npu").requires_grad_()
    for known, words in (((), "only 0% of the arithmetic"), (["npu.npu_fusion*"], "")):
        with audited(known=known) as found:
            functional.scaled_dot_product_attention(q, q, q, None, 0.1).sum().backward()
        found = doubt(found.runs[-1].environment["audit"], of_a_script=False)
        assert (words in found, bool(found)) == (True, bool(words))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("gain", "status"), [(1, "ok"), (1.1, "failed")])
def test_a_function_that_runs_only_on_the_card(audited, dtype, gain, status):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            assert (x.device.type, x.dtype) == ("npu", dtype)
            ctx.save_for_backward(x, weight)
            return (functional.silu(x.float()) * weight).to(dtype)

        @staticmethod
        def backward(ctx, g):
            x, weight, g = (each.float() for each in (*ctx.saved_tensors, g))
            of_x = gain * torch.ops.aten.silu_backward(g * weight, x)
            return of_x.to(dtype), (g * functional.silu(x)).sum(0).to(dtype)

    x, weight = (torch.randn(shape).to("npu", dtype).requires_grad_() for shape in ((64, 96), 96))
    with audited() as found:
        Kernel.apply(x, weight).float().sin().sum().backward()
    assert [result.status for result in found.of("Kernel")] == [status]


class PeakOnTheCard(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.peak, self.storages = 0, WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        value = func(*args, **(kwargs or {}))
        tensors = (x for x in leaves((args, value)) if torch.is_tensor(x) and not x.is_cpu)
        self.storages.update(x.untyped_storage() for x in tensors)
        self.peak = max(self.peak, sum(each.nbytes() for each in self.storages))
        return value


def test_the_copies_for_replays_are_on_the_host(audited):
    def peak(around):
        gc.collect()
        with PeakOnTheCard() as mode, around:
            model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(12))).to("npu")
            optimizer = torch.optim.AdamW(model.parameters(), fused=True)
            model(torch.ones(1, 512).to("npu")).sum().backward()
            optimizer.step()
        return mode.peak

    assert peak(audited(first=1, last=12)) < 1.05 * peak(torch.enable_grad())


def card_only(function):
    def subject(*args):
        assert args[0].device.type == "npu"
        return function(*args)

    return subject


@pytest.mark.parametrize(
    "function",
    [lambda x: functional.dropout(x, 0.3) * x, lambda x: x.topk(3, sorted=False).values.exp()],
    ids=["dropout", "topk"],
)
def test_verify_takes_a_cards_free_choices(function):
    inputs, where = [torch.randn(16, 24)], {"device": "npu-standin", "workload": "captured"}
    routine = gradgauge.function_routine(card_only(function), inputs, against=function)
    assert gradgauge.assert_accurate(routine, **where)
    wrong = gradgauge.function_routine(lambda x: 1.01 * function(x), inputs, against=function)
    with pytest.raises(AssertionError, match=r"a gain of 1\.01"):
        gradgauge.assert_accurate(wrong, **where)


def test_verify_takes_convolutions_in_hf32(monkeypatch):
    def short(x):
        return x + ((x.cpu().view(torch.int32) & -8192).view(x.dtype).to(x.device) - x).detach()

    def subject(x, weight):
        return functional.conv2d(short(x), short(weight))

    inputs = [torch.randn(2, 8, 9, 9), torch.randn(4, 8, 3, 3)]
    right, wrong = (
        gradgauge.function_routine(each, inputs, against=lambda x, w: functional.conv2d(x, w))
        for each in (subject, lambda x, weight: 1.02 * subject(x, weight))
    )
    where = {"device": "npu-standin", "workload": "captured", "dtype": "float32"}
    with pytest.raises(AssertionError):
        gradgauge.assert_accurate(right, **where)
    device = open_device("npu-standin")
    monkeypatch.setattr(device, "reduced_precision", lambda kind: "HF32" * (kind == "conv"))
    gradgauge.assert_accurate(right, **where)
    with pytest.raises(AssertionError, match=r"a gain of 1\.0"):
        gradgauge.assert_accurate(wrong, **where)


def test_the_twin_follows_the_cards_operators(tmp_path):
    for name, device in (("a", "cpu"), ("b", "npu")):
        with pytest.MonkeyPatch.context() as patch, gradgauge.record(name):
            patch.setattr(sys, "argv", ["sample.py", device])
            sample.main()
    found = gradgauge.diff("a", "b")
    assert (found.passed, found.notes) == (True, []), found
    found = gradgauge.diff(*(record(tmp_path / x, "text", 0, x) for x in ("none", "on_npu")))
    assert (found.passed, found.notes) == (True, []), str(found)
