import math
from functools import partial

import pytest
import torch
from benchmarks import _samples
from benchmarks import conjugate_gradient as cg_suite
from benchmarks import sever as sever_suite

import gradgauge_impl
from gradgauge import Probe
from gradgauge.declarations.invariants import Outputs
from gradgauge.devices import open_device
from gradgauge.metrics.memory import peak_bytes
from gradgauge_impl import fisher_vector_product
from support import BACKENDS, DTYPES, failures, randn, seeded


@pytest.fixture
def conjugate_gradient(backend):
    return partial(gradgauge_impl.conjugate_gradient, backend=backend)


@pytest.fixture
def sever(backend):
    return partial(gradgauge_impl.sever, backend=backend)


def conditioned(condition, seed, rows=300, width=60):
    left, right = (torch.linalg.qr(randn(n, width, seed=seed + n))[0] for n in (rows, width))
    return left * torch.logspace(0, math.log10(condition) / 2, width) @ right


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("condition", [1, 10, 99, 1e4, 1e6])
@pytest.mark.parametrize("seed", range(3))
def test_conjugate_gradient_is_within_its_bound(checks_on, seed, condition, dtype):
    inputs = {"grad_logp": conditioned(condition, seed), "b": randn(60, seed=seed)}
    assert not failures(checks_on(cg_suite.conjugate_gradient, inputs, dtype=dtype))


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_enough_steps_solve_the_system_at_any_scale(conjugate_gradient, scale):
    grad_logp, b = conditioned(1e3, 0), scale * randn(60)
    x = conjugate_gradient(grad_logp, b, randn(60, seed=1) * scale, nsteps=150)
    torch.testing.assert_close(
        fisher_vector_product(grad_logp, x) / scale, b / scale, atol=1e-4, rtol=0
    )


def test_stopping_is_relative_and_comes_before_the_first_step(conjugate_gradient):
    grad_logp, b = conditioned(10, 0), randn(60)
    rough = conjugate_gradient(grad_logp, b, rtol=0.1, nsteps=50)
    assert 0.01 < (fisher_vector_product(grad_logp, rough) - b).norm() / b.norm() <= 0.1
    again = conjugate_gradient(grad_logp, b, rough, rtol=0.1)
    assert torch.equal(again, rough)
    assert again is not rough


def test_a_nan_is_not_taken_for_convergence(conjugate_gradient):
    assert conjugate_gradient(torch.eye(2), torch.tensor([1, math.nan])).isnan().all()


@pytest.mark.parametrize("share", [0.02, 0.1, 0.18])
@pytest.mark.parametrize("options", [{}, {"normalize": True}])
def test_the_filter_matches_the_exact_one_on_planted_outliers(checks_on, share, options):
    for seed in range(5):
        inputs = _samples.synthetic(1000, 30, share, strength=100)(seeded(seed))
        assert not failures(checks_on(sever_suite.sever, inputs, options))
        exact = sever_suite.oracle(
            **{k: v.double() if v.is_floating_point() else v for k, v in inputs.items()}, **options
        )
        assert (
            sever_suite.cosine(exact.direction, exact.clean_direction) >= 0.995
        )  # So the check bites.


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("refit", [True, False])
def test_with_a_clear_margin_it_is_the_exact_filter(sever, refit, dtype):
    inputs = _samples.synthetic(400, 8, share=0.05, strength=1000)(seeded())
    grad_logp = inputs["grad_logp"].masked_fill(inputs["outliers"][:, None], 2.0).to(dtype)
    loss_grad = inputs["loss_grad"].masked_fill(inputs["outliers"][:, None], 500.0).to(dtype)
    options = {"rounds": 1, "refit": refit}
    exact = sever_suite.oracle(
        loss_grad.double(), grad_logp.double(), inputs["outliers"], **options
    )
    direction, kept = sever(loss_grad, grad_logp, **options)
    assert kept.tolist() == exact.kept.tolist() == (~inputs["outliers"]).nonzero()[:, 0].tolist()
    assert direction.dtype == dtype
    assert (direction - exact.direction).norm() <= 100 * torch.finfo(
        dtype
    ).eps * exact.direction.norm()


@pytest.mark.parametrize(
    ("losses", "fraction", "too_far"),
    [
        pytest.param(lambda noise: noise + 1, 0.05, 1e-6, id="ordinary"),
        pytest.param(lambda noise: noise - noise.flip(0), 0, 1e-7, id="rows_cancel"),
        pytest.param(lambda noise: noise * torch.eye(40, 1), 0.05, 1e-8, id="warm_start"),
    ],
)
def test_the_check_of_the_direction_allows_rounding_and_no_more(sever, losses, fraction, too_far):
    def failed(seed, offset):
        loss_grad, grad_logp = losses(randn(40, 4, seed=seed)), randn(40, 4, seed=100 + seed)
        options = {"rounds": 1, "fraction": fraction}
        direction, kept = sever(loss_grad, grad_logp, **options)
        inputs = {"loss_grad": loss_grad, "grad_logp": grad_logp, "outliers": torch.zeros(40) > 0}
        outputs = Outputs((direction + offset, kept), {})
        probe = Probe(inputs, options, torch.float32, lambda _: outputs)
        (check,) = sever_suite.direction_solves_the_kept_rows(probe)
        return not check.passed

    assert not any(failed(seed, 0) for seed in range(10))
    assert all(failed(seed, too_far) for seed in range(10))


def test_rows_that_are_not_finite_go_first_and_on_top_of_the_quota(sever):
    loss_grad, grad_logp = randn(100, 5), randn(100, 5, seed=1)
    loss_grad[3, 1], grad_logp[7, 0], loss_grad[9, 4], loss_grad[11] = (
        math.nan,
        math.inf,
        -math.inf,
        1e30,
    )
    direction, kept = sever(loss_grad, grad_logp)
    assert len(kept) == 100 - 3 - 4 * 5
    assert not {3, 7, 9, 11} & set(kept.tolist())
    assert direction.norm() < 1


def test_it_is_deterministic_and_leaves_everything_alone(sever):
    loss_grad, grad_logp = randn(5, 200).T, randn(200, 10, seed=1)[:, ::2]
    random_state = torch.get_rng_state()
    torch.testing.assert_close(
        sever(loss_grad, grad_logp), sever(loss_grad, grad_logp), rtol=0, atol=0
    )
    assert torch.equal(random_state, torch.get_rng_state())
    assert torch.equal(loss_grad, randn(5, 200).T)


def test_it_forms_no_matrix_of_residuals(sever):
    loss_grad, grad_logp = randn(2000, 500), randn(2000, 500, seed=1)
    assert (
        peak_bytes(lambda: sever(loss_grad, grad_logp), open_device("cpu")) < loss_grad.nbytes / 10
    )


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (1, 1), (40, 1), (40, 3)])
def test_empty_tiny_and_zero_inputs(sever, shape):
    direction, kept = sever(torch.zeros(shape), torch.zeros(shape))
    assert direction.tolist() == [0] * shape[1]
    assert len(kept) == shape[0] - 4 * round(0.05 * shape[0])


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"fraction": 0.25}, "none would be left"),
        ({"fraction": -0.1}, "fraction"),
        ({"rounds": -1}, "rounds"),
        ({"nsteps": 1.5}, "nsteps"),
        ({"damping": -1}, "damping"),
        ({"loss_grad": torch.ones(8, 3)}, "loss_grad"),
        ({"loss_grad": torch.ones(8, 2).double()}, "loss_grad"),
        ({"grad_logp": torch.ones(8)}, "grad_logp"),
        ({"loss_grad": torch.full((8, 2), math.nan)}, "finite"),
    ],
)
def test_bad_input_is_named(sever, change, name):
    with pytest.raises(ValueError, match=name):
        sever(**{"loss_grad": torch.ones(8, 2), "grad_logp": torch.ones(8, 2)} | change)


@pytest.mark.parametrize("shape", [(100, 21), (300, 140), (30, 6)])
@pytest.mark.parametrize("options", [{}, {"normalize": True}, {"damping": 0.0}])
def test_the_back_ends_keep_the_same_rows(shape, options):
    for seed in range(12):
        inputs = randn(*shape, seed=seed), randn(*shape, seed=100 + seed)
        fused, portable = (gradgauge_impl.sever(*inputs, **options, backend=b) for b in BACKENDS)
        assert fused.kept.tolist() == portable.kept.tolist()
        assert (fused.direction - portable.direction).norm() < 1e-4 * fused.direction.norm()


def test_of_rows_that_tie_the_first_ones_go(sever):
    loss_grad = torch.zeros(20, 2)
    loss_grad[[3, 8, 15], 0] = 4.0
    kept = sever(loss_grad, torch.zeros(20, 2), rounds=1, fraction=0.1).kept
    assert set(range(20)) - set(kept.tolist()) == {3, 8}


SINGULAR = {
    "wide": lambda seed: randn(5, 20, seed=seed),
    "one row": lambda seed: randn(1, 3, seed=seed),
    "low rank": lambda seed: randn(50, 3, seed=seed).round() @ randn(3, 12, seed=seed + 50).round(),
    "repeated column": lambda seed: randn(40, 4, seed=seed)[:, [0, 1, 2, 3, 0]],
    "zero column": lambda seed: randn(40, 5, seed=seed) * torch.tensor([1, 1, 0, 1, 1]),
    "zero": lambda seed: torch.zeros(4, 3),
    "no rows": lambda seed: torch.zeros(0, 3),
}


@pytest.mark.parametrize("matrix", SINGULAR)
@pytest.mark.parametrize("nsteps", [10, 100])
@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-2), (torch.float64, 1e-7)])
def test_a_breakdown_gives_the_nearest_least_squares_solution(
    conjugate_gradient, matrix, nsteps, warm, dtype, tolerance
):
    for seed in range(8):
        grad_logp = SINGULAR[matrix](seed).double()
        b, x0 = randn(2, grad_logp.shape[1], seed=seed + 9).double()
        fisher, x0 = grad_logp.T @ grad_logp, x0 * warm
        right = x0 + torch.linalg.pinv(fisher, hermitian=True, rtol=1e-12) @ (b - fisher @ x0)
        given = (each.to(dtype) for each in (grad_logp, b, x0)[: 2 + warm])
        x = conjugate_gradient(*given, nsteps=nsteps, damping=0)
        assert (x - right).norm() <= tolerance * right.norm()


def test_a_small_column_is_no_breakdown(conjugate_gradient):
    grad_logp = torch.diag(torch.tensor([1.0, 1e-5]))
    x = conjugate_gradient(grad_logp, torch.ones(2), damping=0)
    torch.testing.assert_close(x, torch.tensor([1.0, 1e10]), rtol=1e-3, atol=0)
