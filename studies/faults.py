"""Realistic faults, each one edit to the source of a subject."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

IMPL = Path(__file__).parent.parent / "impl" / "gradgauge_impl"


@dataclass(frozen=True)
class Fault:
    routine: str
    variant: str
    file: str
    description: str
    right: str
    wrong: str

    def plant(self, package: Path) -> None:
        source = (package / self.file).read_text()
        if source.count(self.right) != 1:
            raise ValueError(f"{self}: {self.file} must hold {self.right!r} exactly once")
        (package / self.file).write_text(source.replace(self.right, self.wrong))

    def __str__(self) -> str:
        return f"{self.routine}, {self.variant}: {self.description}"


_rmsprop_kernel = partial(Fault, "rmsprop", "fused", "kernels/rmsprop.py")
_rmsprop = partial(Fault, "rmsprop", "portable", "optim/rmsprop.py")
_grda_kernel = partial(Fault, "grda", "fused", "kernels/grda.py")
_grda = partial(Fault, "grda", "portable", "optim/grda.py")
_solver = partial(Fault, "conjugate_gradient", "portable", "robust/krylov.py")
_sever = partial(Fault, "sever", "portable", "robust/filtering.py")
_masked = partial(Fault, "sever", "portable", "robust/masked.py")
_log_esp = partial(Fault, "log_esp", "portable", "topk/symmetric.py")
_loss = partial(Fault, "topk_loss", "portable", "topk/losses.py")
_INFORMATION, _DRAWING = "categorical/information.py", "categorical/drawing.py"
_neglogp = partial(Fault, "neglogp", "portable", _INFORMATION)
_entropy = partial(Fault, "entropy", "portable", _INFORMATION)
_mode = partial(Fault, "mode", "portable", _DRAWING)
_sample = partial(Fault, "sample", "portable", _DRAWING)
_noise_mode = partial(Fault, "noise_mode", "portable", _DRAWING)
_topk_kernel = partial(Fault, "log_esp", "fused", "kernels/topk.py")
_sample_kernel = partial(Fault, "sample", "fused", "kernels/drawing.py")

FAULTS = [
    _topk_kernel(
        "the crowd's series is one term short", "range(k - 1, -1, -1)", "range(k - 2, -1, -1)"
    ),
    _topk_kernel("two lanes are never joined", "(8, 4, 2, 1)", "(8, 4, 2)"),
    _sample_kernel("the level is not reduced within a block", "level -= masses[earlier]", "pass"),
    Fault(
        "entropy",
        "fused",
        "kernels/functions.py",
        "exp is three terms short",
        "(7, 23, 127)",
        "(4, 23, 127)",
    ),
    Fault(
        "conjugate_gradient",
        "fused",
        "kernels/samples.py",
        "the last row counts twice",
        " * (m > k)",
        "",
    ),
    _rmsprop_kernel("eps inside the root", "(square_root(v) + eps)", "square_root(v + eps)"),
    _rmsprop_kernel("a long tensor's halves overlap", "((count + 1) >> 1)", "((count - 1) >> 1)"),
    _rmsprop_kernel("a step 0.1% too long", "w -= lr * direction", "w -= 1.001 * lr * direction"),
    _rmsprop_kernel(
        "maximize also negates the decay", "g + weight_decay * w", "g + sign * weight_decay * w"
    ),
    _rmsprop_kernel("the master copy is never read", "== w, precise, w)", "== w, w, w)"),
    _rmsprop_kernel(
        "the variance decays too late",
        "alpha * (v + one_minus_alpha * deviation * deviation)",
        "alpha * v + one_minus_alpha * deviation * deviation",
    ),
    Fault(
        "rmsprop",
        "fused",
        "kernels/elements.py",
        "bfloat16 truncates",
        "builder.add(odd, word(0x7FFF))",
        "word(0)",
    ),
    _rmsprop("the step count starts at 1", 'setdefault("step", 0)', 'setdefault("step", 1)'),
    _rmsprop("resuming derives the variance again", 'state.get("variance", derived)', "derived"),
    _rmsprop(
        "weight decay overwrites the gradients",
        'grads = each("add", grads, weights',
        'grads = each("add_", grads, weights',
    ),
    Fault(
        "rmsprop",
        "portable",
        "optim/base.py",
        "loading rounds the state to the weights' dtype",
        "value.detach(), param)",
        "value.to(param.dtype), param)",
    ),
    Fault(
        "rmsprop",
        "fused",
        "optim/fused.py",
        "strided weights are not written back",
        "torch._foreach_copy_(tensors[WEIGHT], copies[WEIGHT])",
        "pass",
    ),
    _grda("an off-by-one step count", "((t + 1) ** mu - t**mu)", "((t + 2) ** mu - (t + 1) ** mu)"),
    _grda(
        "the threshold's closed form, wrong under a schedule",
        '+= growth[state["step"]]',
        '= scale * (state["step"] + 1) ** mu',
    ),
    _grda(
        "all tensors share the first one's step count",
        'growth[state["step"]]',
        "growth[max(growth)]",
    ),
    _grda_kernel(
        "negative weights are not pruned",
        "where(a < -threshold, -threshold,",
        "where(a < -threshold, 0,",
    ),
    _grda_kernel(
        "pruned weights are tiny, not zero",
        "i, stop, a - clipped)",
        "i, stop, a - clipped + 1e-30)",
    ),
    _solver("an absolute stopping test", "length * max(rtol, info.eps**2)", "1e-5 / scale"),
    _solver("steepest descent", "taken[-1][0].addcdiv(unit, length) if taken else ", ""),
    _solver("the start is ignored", "x, eigenvalues = x0,", "x, eigenvalues = None,"),
    Fault(
        "conjugate_gradient",
        "portable",
        "robust/fisher.py",
        "damping counted twice",
        "beta=damping",
        "beta=2 * damping",
    ),
    _sever("a skipped round", "for _ in range(rounds):", "for _ in range(rounds - 1):"),
    _sever("no refit", "if refit or x is None:", "if x is None:"),
    _masked("residuals are not centred", "residuals -= self.shares @ ", ""),
    _masked(
        "the mean counts dropped rows", "dtype) / max(self.count, 1)", "dtype) / len(self.dropped)"
    ),
    _masked("wide residuals are not centred", ".addcmul(self.shares, values.sum(), value=-1)", ""),
    _masked("-inf passes for finite", " & matrix.amin(1).isfinite()", ""),
    _masked("scores keep their sign", ".abs_()", ""),
    Fault(
        "sever",
        "portable",
        "robust/krylov.py",
        "an unseeded start",
        "size, generator=generator,",
        "size,",
    ),
    _log_esp("a gradient 0.1% off", ".mul_(ctx.rate)", ".mul_(1.001 * ctx.rate)"),
    _log_esp(
        "-1e9 is no mask",
        "competing.masked_fill(competing < MASKED_BELOW, -math.inf)",
        "competing.clone()",
    ),
    _log_esp(
        "a wrong second derivative",
        "(upstream * value)",
        "(upstream * value.detach()).add(0 * value)",
    ),
    _log_esp(
        "the tilt is not balanced",
        "while uncertainty > 2 / math.sqrt(k):",
        "while uncertainty > 20:",
    ),
    Fault(
        "log_esp",
        "portable",
        "topk/product.py",
        "an odd class loses its gradient",
        "= upstream[:terms, :, pairs:]",
        "= 0",
    ),
    _loss(
        "the margin is not divided by tau",
        "_margin(rival, own, k, alpha) / tau",
        "_margin(rival, own, k, 0) / tau + alpha",
    ),
    _loss(
        "the target is its own rival",
        "rows.detach().scatter(1, indices.unsqueeze(1), -math.inf)",
        "rows.detach().clone()",
    ),
    _loss(
        "softplus overflows",
        "-tau * functional.logsigmoid(-exponent)",
        "tau * exponent.exp().log1p()",
    ),
    _neglogp(
        "an offset cancels",
        ".log() + (maximum.squeeze(-1) - chosen)",
        ".log() + maximum.squeeze(-1) - chosen",
    ),
    _neglogp(
        "small probabilities are clamped",
        "chosen == -math.inf, values)",
        "chosen == -math.inf, values.clamp_max(87))",
    ),
    _entropy("NaN with a masked action", ".clamp_min(_NEGLIGIBLE_LOGIT)", ""),
    _entropy("small terms are cut off", "_NEGLIGIBLE_LOGIT = -1e3", "_NEGLIGIBLE_LOGIT = -16.0"),
    _entropy("half types compute in half", "    logits = widen(logits)\n", ""),
    _mode("a fully masked row gives class 0", "index.where(best > -math.inf, NO_CLASS)", "index"),
    _sample(
        "a temperature 5% off",
        "weights = (logits - maximum).exp_()",
        "weights = ((logits - maximum) / 1.05).exp_()",
    ),
    _sample(
        "the last, short block is never drawn",
        "sums[..., -1] = weights[..., blocks * width :].sum(-1)",
        "pass",
    ),
    _sample(
        "all rows share one uniform number", "level = (1 - uniform)", "level = (1 - uniform[:1])"
    ),
    _noise_mode("noise of the wrong sign", ".div_(logs)", ".mul_(logs)"),
    _noise_mode(
        "uniform numbers of bfloat16 precision",
        "uniform = uniform_like(logits.shape, logits, generator)",
        "uniform = uniform_like(logits.shape, logits.bfloat16(), generator).to(logits.dtype)",
    ),
]
