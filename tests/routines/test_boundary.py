"""No kind of tensor may crash a routine, or make it return what the values do not give."""

import re
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.testing._internal.two_tensor import TwoTensor

import gradgauge_impl as impl
from support import BACKENDS, ROOT, randn, seeded

pytestmark = pytest.mark.filterwarnings("ignore:.*(nested|trace|quantize)")


class Marked(torch.Tensor):
    pass


def zeros(x):
    return torch._efficientzerotensor(x.shape, dtype=x.dtype)


def with_storage_of(share):
    def make(x):
        x = x.clone()
        x.untyped_storage().resize_(int(share * x.nbytes))
        return x

    return make


def escaped_from(transform):
    def make(x):
        caught = []
        transform(lambda y: (caught.append(y), y.sum())[1])(x[None].float())
        return caught[0]

    return make


# Tensors that stand for the values of `kind(x) + 0`, and that every routine must take.
USABLE = {
    "plain": torch.clone,
    "zero": zeros,
    "view of a zero": lambda x: zeros(torch.stack([x, x]))[1],
    "negated": lambda x: torch._neg_view(-x),
    "offset": lambda x: torch.stack([x, x])[1],
    "strided": lambda x: torch.stack([x, x], -1)[..., 0],
    "transposed": lambda x: x.t().contiguous().t(),
    "expanded": lambda x: x[:1].expand(x.shape),
    "copy on write": torch._lazy_clone,
    "inference": torch.inference_mode()(torch.clone),
    "shared": lambda x: x.clone().share_memory_(),
    "from numpy": lambda x: torch.from_numpy(x.numpy().copy()),
    "parameter": lambda x: torch.nn.Parameter(x.clone(), requires_grad=False),
    "subclass": lambda x: x.clone().as_subclass(Marked),
}
# Tensors that stand for x, and may be refused.
DOUBTFUL = {
    "sparse": torch.Tensor.to_sparse,
    "mkldnn": lambda x: x.to_mkldnn(),
    "functional": lambda x: torch._to_functional_tensor(x.clone()),
    "wrapper": lambda x: TwoTensor(x.clone(), x.clone()),
}
# Tensors without usable values, which must be refused.
UNUSABLE = {
    "freed": with_storage_of(0),
    "shrunk": with_storage_of(0.5),
    "nested": lambda x: torch.nested.nested_tensor([x, x[:1]]),
    "complex": lambda x: x.to(torch.complex64),
    "quantised": lambda x: torch.quantize_per_tensor(x.float(), 0.1, 0, torch.qint8),
    "escaped from vmap": escaped_from(torch.vmap),
}
REFUSALS = (ValueError, RuntimeError, TypeError, AssertionError)


def stepped(optimizer_class, **options):
    def run(grad, matrix, backend):
        """The odd gradient comes second, when the optimizer has met ordinary ones."""
        param = matrix.clone().requires_grad_()
        optimizer = optimizer_class([param], **options, backend=backend)
        for param.grad in (matrix.flip(0), grad, matrix.flip(0)):
            optimizer.step()
        return param.detach()

    return run


def pulled_back(function):
    def run(upstream, matrix, backend):
        x = matrix.clone().requires_grad_()
        return torch.autograd.grad(function(x, backend), x, upstream)[0]

    return run


def labels_of(x):
    return torch.arange(len(x)) % x.shape[1]


def pd(x, backend):
    return impl.CategoricalPd(x, backend=backend)


ROWS = {
    "entropy": lambda x, b: pd(x, b).entropy(None),
    "neglogp": lambda x, b: pd(x, b).neglogp(labels_of(x), None),
    "log_esp": lambda x, b: impl.log_esp(x, 2, backend=b)[:, 0],
    "topk": lambda x, b: impl.smooth_topk_loss(x, labels_of(x), k=2, reduction=None, backend=b),
}
# Each takes the odd tensor `x`, and an ordinary matrix `m`. What `x` is made from comes first.
WHOLE, ROW, COLUMN, LABELS = (lambda m: m + 1), (lambda m: m[0] + 1), (lambda m: m[:, 0]), labels_of
USES = {
    **{name: (WHOLE, lambda x, m, b, f=f: f(x, b)) for name, f in ROWS.items()},
    **{f"{name} upstream": (COLUMN, pulled_back(f)) for name, f in ROWS.items()},
    "mode": (WHOLE, lambda x, m, b: pd(x, b).mode()),
    "sample": (WHOLE, lambda x, m, b: pd(x, b).sample(generator=seeded())),
    "noise_mode": (WHOLE, lambda x, m, b: pd(x, b).noise_mode(generator=seeded())),
    "actions": (LABELS, lambda x, m, b: pd(m, b).neglogp(x)),
    "target": (LABELS, lambda x, m, b: impl.smooth_topk_loss(m, x, k=2, backend=b)),
    "product's matrix": (WHOLE, lambda x, m, b: impl.fisher_vector_product(x, m[0], backend=b)),
    "product's vector": (ROW, lambda x, m, b: impl.fisher_vector_product(m, x, backend=b)),
    "solver's matrix": (WHOLE, lambda x, m, b: impl.conjugate_gradient(x, m[0], backend=b)),
    "solver's b": (ROW, lambda x, m, b: impl.conjugate_gradient(m, x, backend=b)),
    "solver's start": (ROW, lambda x, m, b: impl.conjugate_gradient(m / 30, m[0], x, backend=b)),
    "sever's losses": (WHOLE, lambda x, m, b: impl.sever(x, m, backend=b).direction),
    "sever's scores": (WHOLE, lambda x, m, b: impl.sever(m, x, backend=b).direction),
    "rmsprop": (WHOLE, stepped(impl.FusedRMSprop, centered=True)),
    "grda": (WHOLE, stepped(impl.GRDA, c=1.0)),
}
MATRICES = st.builds(randn, st.integers(2, 9), st.sampled_from([4, 17, 150]))


def plain(result):
    if isinstance(result, TwoTensor):
        return result.a
    if torch._is_functional_tensor(result):
        torch._sync(result)
        return torch._from_functional_tensor(result)
    return result.as_subclass(torch.Tensor)


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("backend", [*BACKENDS, "auto"])
@given(matrix=MATRICES)
@settings(max_examples=3)
def test_every_kind_of_tensor_gives_the_answer_of_its_values_or_an_error(use, backend, matrix):
    source, run = USES[use]
    for name, kind in (USABLE | DOUBTFUL).items():
        if (name, use) in (("wrapper", "rmsprop"), ("wrapper", "grda")):
            continue  # It writes twice to a plain tensor, in torch.optim too.
        falls_back = name == "subclass" or name in DOUBTFUL
        try:
            odd = kind(source(matrix))
        except RuntimeError:  # There are no such integer tensors.
            assert name == "mkldnn"
            continue
        values = source(matrix) if falls_back else odd.clone().contiguous()
        expected = run(
            values, matrix, "portable" if falls_back and "upstream" not in use else backend
        )
        try:
            result = run(odd, matrix, backend)
        except REFUSALS:
            if name in DOUBTFUL or (falls_back and backend == "fused"):
                continue
            raise
        size = float(expected.abs().max())
        torch.testing.assert_close(
            plain(result), expected, rtol=0, atol=1e-4 * size, msg=f"{name}: {{}}".format
        )


@pytest.mark.parametrize("use", [use for use in USES if "upstream" not in use])
def test_a_tensor_without_values_is_refused(use, backend):
    (source, run), matrix = USES[use], randn(8, 4000)
    for kind in UNUSABLE.values():
        odd = kind(source(matrix))
        with pytest.raises(REFUSALS):
            run(odd, matrix, backend)


@pytest.mark.parametrize("name", ["entropy", "neglogp", "topk"])
@pytest.mark.parametrize("kind", ["freed", "shrunk"])
def test_an_upstream_gradient_without_values_is_refused(name, kind):
    with pytest.raises(ValueError, match="freed or shrunk"):
        pulled_back(ROWS[name])(UNUSABLE[kind](randn(8)), randn(8, 20), "fused")


@pytest.mark.parametrize("make", [impl.FusedRMSprop, impl.GRDA])
def test_the_gradient_of_a_sign_is_a_zero_gradient(make, backend):
    weight = randn(3, 4).requires_grad_()
    functional.linear(randn(2, 4), weight.sgn()).sum().backward()
    optimizer = make([weight], backend=backend)
    if make is impl.FusedRMSprop:
        assert optimizer.clip_grad_norm_(1.0) == 0
    optimizer.step()
    assert torch.equal(weight, randn(3, 4))


@pytest.mark.parametrize("make", [impl.FusedRMSprop, impl.GRDA])
@pytest.mark.parametrize("share", [0, 0.5])
@pytest.mark.parametrize("victim", range(3))
def test_a_storage_that_shrinks_between_steps_is_noticed(make, backend, share, victim):
    weight = randn(100_000).requires_grad_()
    weight.grad, optimizer = randn(100_000), make([weight], backend=backend)
    optimizer.step()
    state = next(filter(torch.is_tensor, optimizer.state[weight].values()))
    (weight, weight.grad, state)[victim].untyped_storage().resize_(int(share * weight.nbytes))
    with pytest.raises(ValueError, match="freed or shrunk"):
        optimizer.step()


@pytest.mark.parametrize("kind", ["zero", "negated", "strided", "transposed", "expanded"])
def test_state_that_is_replaced_counts_by_its_values(kind, backend):
    weights = []
    for resolve in (lambda x: x, lambda x: x.clone().contiguous()):
        weight = randn(5, 40).requires_grad_()
        weight.grad, optimizer = randn(5, 40), impl.GRDA([weight], backend=backend)
        optimizer.step()
        optimizer.state[weight]["accumulator"] = resolve(USABLE[kind](randn(5, 40, seed=1)))
        optimizer.step()
        weights.append(weight)
    assert torch.equal(*weights)


def gradient(function, x, backend, around=nullcontext, meddle=lambda x: None):
    x = x.clone().requires_grad_()
    with around():
        loss = function(x, backend).sum()
    meddle(x)
    loss.backward()
    return x.grad


@pytest.mark.parametrize("name", ROWS)
@pytest.mark.parametrize("classes", [18, 3000])
@pytest.mark.parametrize(
    ("pack", "unpack", "tolerance"),
    [
        (torch.Tensor.float, lambda x: x, 1e-6),
        (torch.Tensor.bfloat16, torch.Tensor.double, 1e-2),
        (torch.clone, USABLE["strided"], 1e-12),
        (torch.clone, USABLE["negated"], 1e-12),
        (torch.clone, USABLE["subclass"], 1e-12),
    ],
)
def test_saved_tensor_hooks_cost_only_their_rounding(name, classes, pack, unpack, tolerance):
    def of_floats(hook):
        return lambda x: hook(x) if x.is_floating_point() else x

    def hooks():
        return torch.autograd.graph.saved_tensors_hooks(of_floats(pack), of_floats(unpack))

    x = randn(7, classes, dtype=torch.float64)
    expected = gradient(ROWS[name], x, "portable")
    found = plain(gradient(ROWS[name], x, "fused", hooks))
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", ["neglogp", "topk"])
@pytest.mark.parametrize("unpack", [lambda x: x[:1], UNUSABLE["freed"], lambda x: x + 10**6])
def test_a_hook_that_unpacks_something_else_is_refused(name, unpack):
    def hooks():
        return torch.autograd.graph.saved_tensors_hooks(torch.clone, unpack)

    with pytest.raises(REFUSALS):
        gradient(ROWS[name], randn(7, 3000), "fused", hooks)


@pytest.mark.parametrize("name", ROWS)
@pytest.mark.parametrize("swap", [torch.Tensor.double, torch.Tensor.half, torch.zeros_like])
def test_the_gradient_is_that_of_the_forward_pass_whatever_is_assigned_to_data(name, swap):
    def meddle(x):
        x.data = swap(x.data)

    x = randn(7, 3000)
    found = gradient(ROWS[name], x, "fused", meddle=meddle)
    assert torch.equal(found, gradient(ROWS[name], x, "fused").to(found.dtype))


@pytest.mark.parametrize("name", ROWS)
def test_scores_that_were_freed_before_the_backward_pass_are_refused(name):
    with pytest.raises(RuntimeError, match="freed or shrunk"):
        gradient(
            ROWS[name], randn(7, 3000), "fused", meddle=lambda x: x.untyped_storage().resize_(0)
        )


@pytest.mark.parametrize("name", ROWS)
@pytest.mark.parametrize("record", [torch.jit.trace, lambda f, x: make_fx(f)(x)])
def test_a_recorded_graph_holds_the_work(name, record):
    graph = record(lambda x: ROWS[name](x, "auto"), randn(3, 20))
    other = randn(3, 20, seed=1)
    torch.testing.assert_close(graph(other), ROWS[name](other, "fused"))


def test_only_the_boundary_takes_addresses():
    files = (ROOT / "impl/gradgauge_impl").rglob("*.py")
    assert [f.name for f in files if re.search("data_ptr", f.read_text())] == ["_boundary.py"]
