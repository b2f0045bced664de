import math

import pytest
import torch
from benchmarks import categorical

from gradgauge_impl import CategoricalPd, CategoricalPdPytorch, Pd
from support import DTYPES, failures, randn, seeded


@pytest.fixture(params=[CategoricalPd, CategoricalPdPytorch])
def of_logits(request, backend):
    def build(logits):
        distribution = request.param(backend=backend)
        distribution.update_logits(logits)
        return distribution

    return build


def hard_rows(classes):
    rows = torch.cat([randn(1, classes), 30 * randn(1, classes), torch.zeros(3, classes)])
    rows[3, 0] = 12  # One large term ahead of many equal small ones defeats a running sum.
    rows[4, 1::2] = -math.inf
    return rows


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("offset", [0, 1e4])
@pytest.mark.parametrize("classes", [1, 18, 150_000])
def test_values_and_gradients_are_within_bounds(checks_on, classes, offset, dtype):
    inputs = {"logits": hard_rows(classes) + offset}
    assert not failures(checks_on(categorical.entropy, inputs, dtype=dtype))
    assert not failures(checks_on(categorical.mode, inputs, dtype=dtype))
    inputs["actions"] = torch.tensor([0, classes - 1, 0, 0, classes - 1])
    assert not failures(checks_on(categorical.neglogp, inputs, dtype=dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("classes", [1, 5, 64, 65, 131])
@pytest.mark.parametrize(
    "routine", [categorical.sample, categorical.noise_mode], ids=lambda r: r.name
)
def test_samplers_fit(checks_on, routine, classes, dtype):
    logits = torch.cat([hard_rows(classes), hard_rows(classes) + 1e4]).repeat(200, 1)
    assert not failures(checks_on(routine, {"logits": logits}, dtype=dtype, draws=60_000))


@pytest.mark.parametrize("uniform", [0.0, 1 - 2**-24])
@pytest.mark.parametrize("classes", [5, 203])
def test_extreme_uniform_numbers_never_pick_a_masked_action(
    of_logits, monkeypatch, classes, uniform
):
    monkeypatch.setattr(torch, "rand", lambda shape, **_: torch.full(shape, uniform))
    distribution = of_logits(torch.eye(classes).log())
    assert distribution.sample().tolist() == list(range(classes))
    assert distribution.noise_mode().tolist() == list(range(classes))


@pytest.mark.parametrize("filler", [-math.inf, math.nan])
@pytest.mark.parametrize("classes", [3, 100])
def test_a_row_without_a_valid_action_gives_no_valid_answer(of_logits, classes, filler):
    distribution = of_logits(torch.stack([torch.full((classes,), filler), torch.zeros(classes)]))
    for choice in (distribution.mode(), distribution.sample(), distribution.noise_mode()):
        assert choice[0] == -1
        assert choice[1] >= 0
    assert distribution.entropy(None).isnan().tolist() == [True, False]
    assert distribution.neglogp(torch.tensor([0, 0]), None).isnan().tolist() == [True, False]


def test_second_derivatives_are_right(of_logits):
    logits = randn(3, 6, dtype=torch.float64).requires_grad_()
    mask = torch.tensor([0, 0, -math.inf, 0, 0, 0])
    actions = torch.tensor([0, 5, 1])
    assert torch.autograd.gradgradcheck(lambda x: of_logits(x + mask).entropy(None), logits)
    assert torch.autograd.gradgradcheck(lambda x: of_logits(x + mask).neglogp(actions), logits)


def test_per_sample_gradients_through_vmap():
    logits, actions = randn(4, 6), torch.tensor([0, 5, 1, 1])
    gradients = torch.func.vmap(torch.func.grad(lambda x, a: CategoricalPd(x).neglogp(a)))(
        logits, actions
    )
    torch.testing.assert_close(gradients, logits.softmax(1) - torch.eye(6)[actions])


@pytest.mark.parametrize("batch", [(), (0,), (2, 3)])
@pytest.mark.parametrize("classes", [4, 70])
def test_shapes_and_reductions(of_logits, batch, classes):
    distribution = of_logits(randn(*batch, 2 * classes)[..., ::2])
    actions = distribution.sample()
    assert actions.shape == distribution.mode().shape == distribution.noise_mode().shape == batch
    for method in (distribution.entropy, lambda how: distribution.neglogp(actions, how)):
        assert method(None).shape == method("none").shape == batch
        torch.testing.assert_close(method("sum"), method(None).sum())
        torch.testing.assert_close(method("mean"), method(None).mean(), equal_nan=True)


def test_default_reductions():
    assert CategoricalPd(torch.zeros(3, 2)).entropy().shape == ()
    assert CategoricalPdPytorch(torch.ones(3, 2)).entropy().shape == (3,)


@pytest.mark.parametrize("method", ["sample", "noise_mode"])
def test_a_generator_repeats_and_spares_the_global_one(of_logits, method):
    draw, random_state = getattr(of_logits(randn(50, 100)), method), torch.get_rng_state()
    assert torch.equal(draw(generator=seeded()), draw(generator=seeded()))
    assert torch.equal(random_state, torch.get_rng_state())
    assert not torch.equal(draw(), draw())


def test_viz(of_logits):
    logits = randn(5, 7, dtype=torch.bfloat16).requires_grad_()
    distribution = of_logits(logits)
    assert (
        set(distribution.mode(viz=True)[1]) == set(distribution.sample(viz=True)[1]) == {"logits"}
    )
    drawn, arrays = distribution.noise_mode(viz=True)
    assert arrays["logits"].tolist() == logits.tolist()
    assert (arrays["noise_logits"] == arrays["logits"] + arrays["noise"]).all()
    assert drawn.tolist() == arrays["noise_logits"].argmax(-1).tolist()


def test_the_subclass_is_a_torch_distribution():
    probs = randn(3, 70).exp()
    ours, theirs = CategoricalPdPytorch(probs), torch.distributions.Categorical(probs)
    assert isinstance(ours, Pd)
    draws = ours.sample((4, 2))
    assert draws.shape == (4, 2, 3)
    for read in (
        lambda d: (d.probs, d.logits, d.perplexity(), d.log_prob(draws), d.log_prob(draws.float())),
        lambda d: (d.enumerate_support(), d.expand((2, 3)).entropy(), d.batch_shape, d.param_shape),
        lambda d: torch.distributions.kl_divergence(d, torch.distributions.Categorical(probs + 1)),
    ):
        torch.testing.assert_close(read(ours), read(theirs))
    ours.update_logits(torch.zeros(2))
    assert ours.probs.tolist() == [0.5, 0.5]
    assert ours.batch_shape == ()


def test_a_zero_probability_is_masked():
    probs = torch.tensor([0.25, 0.0, 0.75], requires_grad=True)
    distribution = CategoricalPdPytorch(probs)
    assert distribution.neglogp(torch.tensor(1)) == math.inf
    (gradient,) = torch.autograd.grad(distribution.entropy(), probs)
    assert gradient.isfinite().all()
    assert gradient[1] == 0


@pytest.mark.parametrize(
    ("misuse", "name"),
    [
        (lambda: CategoricalPd().entropy(), "update_logits"),
        (lambda: CategoricalPdPytorch().probs, "update_logits"),
        (lambda: CategoricalPd(torch.zeros(2, 0)), "logits"),
        (lambda: CategoricalPd([0.0]), "logits"),
        (lambda: CategoricalPdPytorch(torch.tensor([-1.0, 2.0])), "probs"),
        (lambda: CategoricalPdPytorch(torch.ones(2)).sample(True), "sample_shape"),
        (lambda: CategoricalPd(torch.zeros(2)).neglogp(torch.tensor(2)), "actions"),
        (lambda: CategoricalPd(torch.zeros(2)).neglogp(torch.tensor([1])), "actions"),
        (lambda: CategoricalPd(torch.zeros(2)).entropy("max"), "reduction"),
    ],
)
def test_bad_input_is_named(misuse, name):
    with pytest.raises(ValueError, match=name):
        misuse()
