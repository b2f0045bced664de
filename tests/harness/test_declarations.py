import math
import sys

import pytest
import torch
from benchmarks import _real

from gradgauge import Unavailable, cached, function_routine, models
from gradgauge.cases import Filters, select, thread_count
from gradgauge.declarations.suite import load_suite
from gradgauge.engine import series_version
from support import ROOT, make_project

SUITE = load_suite(ROOT / "benchmarks")
DECLARATION = """
import torch
from gradgauge import *

SIZE = 10

class Base(torch.nn.Module):
    offset = 1

    @property
    def scale(self):
        return 3

class Net(Base):
    def forward(self, x):
        return self.scale * x.tanh() + self.offset

class Layer(torch.nn.Module):
    def forward(self, x):
        return x.relu()

MODEL = torch.nn.Sequential(Layer(), torch.nn.Linear(SIZE, SIZE))

def helper(generator):
    return MODEL(Net()(torch.randn(SIZE, generator=generator)))

def make(generator):
    return {"x": helper(generator)}

routine = FunctionRoutine(
    name="toy",
    oracle=lambda x, k: k * x,
    bound=Bound(),
    variants=[Variant("v", torch.mul)],
    workloads=[Workload("w", make, {"k": 2})],
)
"""


def test_the_quick_run_covers_all_eleven_routines():
    assert {group.setting.routine for group in select(SUITE.routines, Filters(quick=True))} == {
        "rmsprop", "grda", "conjugate_gradient", "sever", "log_esp", "topk_loss",
        "neglogp", "entropy", "mode", "sample", "noise_mode",
    }  # fmt: skip


@pytest.mark.parametrize(
    ("model", "tensors", "values"),
    [(models.resnet50, 161, 25_557_032), (models.gpt2_small, 148, 124_439_808)],
)
def test_the_models_have_their_published_sizes(model, tensors, values):
    assert (len(model()), sum(map(math.prod, model()))) == (tensors, values)


def test_dtypes_and_threads_that_are_asked_for_replace_the_declared_ones():
    def combinations(**filters):
        groups = select(SUITE.routines, Filters(routines=["grda"], workloads=["res*"], **filters))
        return {(group.setting.dtype, group.setting.threads) for group in groups}

    everywhere = {("float32", 1), ("float32", thread_count("all"))}
    assert combinations() == everywhere | {("bfloat16", 1), ("float16", 1)}
    assert combinations(dtypes=["float32", "float64"]) == everywhere | {("float64", 1)}
    assert combinations(dtypes=["float16"], threads=["3"]) == {("float16", 3)}


@pytest.mark.parametrize(
    ("typed", "plain"),
    [
        ({"dtypes": ["bf16", "FP16"]}, {"dtypes": ["bfloat16", "float16"]}),
        ({"dtypes": ["torch.float32, double"]}, {"dtypes": ["float32", "float64"]}),
        ({"routines": ["RMSprop", "topk-loss"]}, {"routines": ["rmsprop", "topk_loss"]}),
        ({"devices": ["NPU", "CUDA:1"]}, {"devices": ["npu", "cuda:1"]}),
        (
            {"workloads": ["ResNet*"], "threads": ["ALL"]},
            {"workloads": ["resnet*"], "threads": ["all"]},
        ),
        (
            {"variants": ["Torch-Compile"], "quick": True},
            {"variants": ["torch_compile"], "quick": True},
        ),
    ],
)
def test_filters_take_the_spellings_that_people_type(typed, plain):
    assert select(SUITE.routines, Filters(**typed)) == select(SUITE.routines, Filters(**plain))


def versions(folder, source):
    routine = load_suite(make_project(folder, source) / "suite").routines["toy"]
    return [series_version(routine, routine.workloads[0], metric) for metric in ("time", "error")]


@pytest.mark.parametrize(
    ("old", "new", "changes"),
    [
        (
            "def make(generator):",
            '# Why.\n\ndef make(generator: object):\n    """Doc."""',
            [False, False],
        ),
        ('"v", torch.mul', '"v", torch.add', [False, False]),
        ("SIZE = 10", "SIZE = 11", [True, True]),
        ("torch.randn", "torch.rand", [True, True]),
        ("x.tanh()", "x.sin()", [True, True]),
        ("x.relu()", "x.abs()", [True, True]),
        ("offset = 1", "offset = 2", [True, True]),
        ("return 3", "return 4", [True, True]),
        ("class Net(Base):", 'class Net(Base):\n    """Doc."""', [False, False]),
        ('"k": 2', '"k": 3', [True, True]),
        ("k * x", "k + x", [False, True]),
    ],
)
def test_a_series_ends_only_when_its_measurement_changes(tmp_path, old, new, changes):
    before = versions(tmp_path / "before", DECLARATION)
    after = versions(tmp_path / "after", DECLARATION.replace(old, new))
    assert [a != b for a, b in zip(before, after, strict=True)] == changes


def test_captured_inputs_and_the_trusted_function_belong_to_the_series():
    def version(x, against):
        routine = function_routine(torch.sin, {"0": torch.tensor([x])}, against=against)
        return series_version(routine, routine.workloads[0], "error")

    assert version(1.0, "torch:sin") == version(1.0, "torch:sin")
    assert (
        len({version(1.0, "torch:sin"), version(2.0, "torch:sin"), version(1.0, "torch:cos")}) == 3
    )


def test_cached_inputs_are_made_once_and_again_if_damaged(tmp_path, monkeypatch, capsys):
    def make():
        print("making")
        return {"x": torch.arange(3)}

    monkeypatch.setenv("GRADGAUGE_CACHE", str(tmp_path))
    assert cached(make)["x"].tolist() == cached(make)["x"].tolist() == [0, 1, 2]
    assert capsys.readouterr().out == "making\n"
    (file,) = tmp_path.iterdir()
    assert sys.platform == "win32" or file.stat().st_mode & 0o077 == 0
    file.write_bytes(file.read_bytes()[:50])
    assert cached(make)["x"].tolist() == [0, 1, 2]


def test_real_inputs_without_the_extra_name_the_command(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADGAUGE_CACHE", str(tmp_path))
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(Unavailable, match=r'pip install "\.\[real\]"'):
        _real.language_model_logits()


def test_policy_gradients_are_scores_of_the_policy(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADGAUGE_CACHE", str(tmp_path))
    grad_logp, advantages = _real.policy_gradients()
    assert (grad_logp.shape, advantages.shape) == ((5000, 226), (5000,))
    # A score function has mean zero under its own policy.
    assert (grad_logp.mean(0).abs() < 5 * grad_logp.std(0) / 5000**0.5).all()
