"""One test for each private torch interface, so that a new torch shows which one has changed.

Those that register a back end cannot be undone, and are tested with the stand-in in a worker.
"""

import re
from importlib import import_module

import pytest
import torch
from torch.autograd import forward_ad
from torch.autograd.profiler import profile

from gradgauge.core import torch_internals as harness
from gradgauge_impl import _torch_internals as routines
from support import ROOT, needs_the_stand_in, run_module


@pytest.mark.parametrize("package", ["src/gradgauge", "impl/gradgauge_impl"])
def test_no_other_module_uses_one(package):
    private = re.compile(r"\btorch(\.\w+)*\._(?!_|foreach_)")
    users = [f.name for f in (ROOT / package).rglob("*.py") if private.search(f.read_text())]
    assert [name.lstrip("_") for name in users] == ["torch_internals.py"]


def test_pytrees():
    tree = {"a": (torch.ones(1), None), "b": 2}
    assert harness.leaves(harness.map_tensors(torch.Tensor.item, tree)) == [1, None, 2]


def test_what_a_recording_needs():
    x, seen = torch.full((4,), 3.0, requires_grad=True), []
    copy = harness.copy_on_write(x.detach()).add_(1)
    assert (copy[0], x[0]) == (4, 3)
    factors = map(harness.constant_factor, (8 * x.sum(), x.sum() * x.sum(), x.sum()))
    assert list(factors) == [8, 1, 1]
    x.grad = torch.ones(4)
    with harness.observing_clipping(lambda *given: seen.extend(given)):
        torch.nn.utils.clip_grad_norm_(x, 0.5)
    assert (seen[0][0] is x, *seen[1:]) == (True, 0.5, 2)
    usual = torch.rand(3, generator=torch.Generator().manual_seed(0))
    harness.shift_initial_seed(-5)
    assert (torch.initial_seed(), torch.rand(3).tolist()) == (2**64 - 5, usual.tolist())


def test_allocations():
    with profile(use_kineto=True, profile_memory=True) as session:
        torch.empty(25)
    (first, taken), (second, freed) = harness.allocations(session)
    assert (first, taken, freed) == (second, 100, -100)


def test_the_dispatcher():
    assert "aten::add.Tensor" in harness.operation_names()
    assert harness.has_kernel("aten::add.Tensor", "CPU")
    assert not harness.has_kernel("aten::add.Tensor", "XLA")
    assert torch.ops.aten.neg.default.redispatch(harness.CPU_KEYS, torch.ones(())) == -1
    assert import_module(harness.SLOW_IMPORT)

    class Doubling(harness.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return 2 * func(*args, **(kwargs or {}))

    x = torch.ones(())
    with Doubling():
        y = x.neg()
    assert y == -2


def test_negating_a_list():
    harness.negate_all(tensors := [torch.ones(()), torch.ones(())])
    assert tensors == [-1, -1]


@needs_the_stand_in
def test_a_back_end_over_host_memory(tmp_path):
    (tmp_path / "probe.py").write_text(
        "import torch\nfrom gradgauge import devices\n"
        "from gradgauge.core import torch_internals as private\n"
        "print(private.custom_backend_name())\ndevices.open_device('npu-standin')\n"
        "print(private.custom_backend_name(), private.empty_backend_tensor(torch.half).device.type,"
        " private.storage_at(8, 'npu:0', 4).nbytes())"
    )
    assert run_module("probe", cwd=tmp_path).stdout.split() == ["privateuseone", "npu", "npu", "4"]


def test_autocast_and_transforms():
    assert not routines.any_autocast_enabled()
    assert not routines.is_transforming()
    with torch.autocast("cpu"), forward_ad.dual_level():
        assert routines.any_autocast_enabled()
        assert routines.is_transforming()

    def inside(x):
        assert routines.is_transforming()
        assert routines.is_batched(x)
        assert routines.any_true(x > 1)
        return x

    assert not routines.is_batched(torch.vmap(inside)(torch.arange(3)))


def test_zero_tensors():
    x = torch.ones(2, requires_grad=True)
    assert routines.is_zero_tensor(*torch.autograd.grad(x.sgn().sum(), x))
    assert not routines.is_zero_tensor(torch.zeros(2))


def test_the_layout_guard():
    matches = routines.layout_guard([torch.ones(2, 3)])
    assert matches(torch.zeros(2, 3))
    assert not any(map(matches, (torch.ones(3, 2).T, torch.ones(2, 3).double())))


def test_keeping_the_compiler_out():
    hidden = routines.disable_compiler(lambda x: x + torch.compiler.is_compiling())
    assert torch.compile(lambda x: hidden(x) + 1, backend="eager")(torch.zeros(())) == 1


def test_versions_and_written_arguments():
    x = torch.zeros(2)
    assert harness.version(x.add_(1)) == 1
    assert harness.written_arguments(torch.ops.aten.add_.Tensor, (x, 1), {}) == [x]
    assert harness.written_arguments(torch.ops.aten.add.Tensor, (x, 1), {}) == []
    assert harness.map_leaves(str, {"a": [1]}) == {"a": ["1"]}


def test_the_tensors_behind_a_sparse_or_a_wrapping_one():
    from torch.testing._internal.two_tensor import TwoTensor

    indices, values = harness.inner_tensors(torch.eye(2).to_sparse())
    assert (indices.tolist(), values.tolist()) == ([[0, 1], [0, 1]], [1, 1])
    inner = harness.inner_tensors(TwoTensor(torch.ones(1), torch.zeros(1)))
    assert [x.item() for x in inner] == [1, 0]


def test_the_arguments_of_a_custom_operator():
    @torch.library.custom_op("gradgauge_tests::scaled", mutates_args=())
    def scaled(x: torch.Tensor, by: float) -> torch.Tensor:
        return by * x

    assert harness.operator_arguments(scaled) == ["x", "by"]
    assert harness.operator_arguments(torch.ops.gradgauge_tests.scaled) == ["x", "by"]
    assert harness.operator_arguments(torch.sin) is None


def test_the_features_of_a_tensor():
    def features(x):
        tests = "is_ordinary_tensor", "is_eager_tensor", "is_lazy", "owns_memory"
        return [getattr(routines, name)(x) for name in tests]

    x = torch.ones(2)
    assert features(x) == features(x.clone().requires_grad_()) == [True, True, False, True]
    assert features(torch.tensor([1j]).conj().imag) == [True, False, True, True]
    assert features(torch._efficientzerotensor(2)) == [True, False, True, False]
    assert features(x.to_sparse()) == features(x.to("meta")) == [False] * 4


def test_recording_a_graph():
    from torch.fx.experimental.proxy_tensor import make_fx

    assert not routines.is_recording()
    assert make_fx(lambda x: x + routines.is_recording())(torch.zeros(()))(torch.zeros(())) == 1


def test_working_below_autograd():
    x = torch.ones(2, requires_grad=True)
    with routines.untracked(x):
        doubled = 2 * x
    assert not doubled.requires_grad
    assert not doubled.is_inference()
    assert (2 * x).requires_grad


def test_an_operators_schema_decomposition_and_kernels():
    aten = torch.ops.aten
    arguments = harness.schema_arguments(aten.add.Tensor)
    assert {each.name: each.default_value for each in arguments}["alpha"] == 1
    assert harness.written_names(aten.add.out) == ["out"]
    assert harness.written_names(aten.native_batch_norm.default)[0] == "running_mean"
    assert harness.decomposition(aten.cudnn_batch_norm.default)
    assert not harness.kernel_files(aten.i0.default)
    operator = torch.library.custom_op("gradgauge_internals::same", _same, mutates_args=())
    assert harness.kernel_files(operator._opoverload) == {__file__}
    library = torch.library.Library("gradgauge_internals", "FRAGMENT")
    library.define("other(Tensor x) -> Tensor")
    library.impl("other", _same, "CPU")
    assert harness.kernel_files(torch.ops.gradgauge_internals.other.default) == {__file__}


def test_every_backward_pass_is_intercepted():
    x, seen = torch.ones((), requires_grad=True), []
    with harness.intercepting_backward(lambda outputs, run: seen.extend(outputs) or run()):
        (2 * x).backward()
        assert torch.autograd.grad(3 * x, x) == (3,)
    (4 * x).backward()
    assert seen == [2, 3]


def _same(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


def test_the_running_node_is_the_one_that_the_forward_call_made():
    x, seen = torch.ones(1, requires_grad=True), []
    y, made = x.exp(), harness.node_number()
    y.grad_fn.register_prehook(lambda _: seen.append(harness.running_node()))
    y.backward()
    assert harness.node_number(seen[0]) == made
    assert harness.running_node() is None


def test_functions_are_intercepted_even_if_bound_before():
    operator, seen = torch.library.custom_op("gradgauge_internals::f", _same, mutates_args=()), []
    operator.register_autograd(lambda ctx, grad: grad)

    def intercept(function, apply, *args):
        seen.append(harness.operator_behind(function, args)[0])
        return apply(*args)

    with harness.intercepting_functions(intercept):
        operator(torch.ones(1, requires_grad=True))
    operator(torch.ones(1, requires_grad=True))
    assert list(map(str, seen)) == ["gradgauge_internals.f.default"]


def test_modes_transforms_and_a_hooked_calls_keywords():
    with harness.TorchDispatchMode() as mode:
        assert harness.innermost_mode() is mode
        with harness.without_modes():
            assert harness.innermost_mode() is None
    assert torch.vmap(lambda x: x + harness.in_a_transform())(torch.zeros(1)) == 1
    seen = []
    with torch.nn.modules.module.register_module_forward_pre_hook(
        lambda *_: seen.append(harness.keywords_of_hooked_call())
    ):
        torch.nn.Identity()(input=3)
    assert seen == [{"input": 3}]


def test_what_the_audit_of_compiled_code_needs():
    seen = []

    def intercept(graph, compile_it):
        seen.append(graph)
        return compile_it(graph)

    with harness.intercepting_compilation(intercept):
        assert torch.compile(lambda x: x + 1, backend="eager")(torch.ones(())) == 2
    assert len(seen) == 1
    with torch.overrides.BaseTorchFunctionMode() as mode:
        assert harness.function_modes()[-1] is mode
