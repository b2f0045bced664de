"""A quick pass for a result that is plainly right.

An audit judges thousands of large results, and nearly all of them lie within their own rounding.
The screen shows that in a few passes over the data, without the figures that describe an error. It
passes only what the judge would pass before measuring any noise, and it never fails anything.
"""

import math

from torch import Tensor

from gradgauge.core.tensors import in_blocks, l2, masked_places, ratio
from gradgauge.numerics import policy
from gradgauge.numerics.checks import Check, Limit
from gradgauge.numerics.formats import is_narrow, precision, typical_rounding, unit_roundoff
from gradgauge.numerics.judge import norm_limit, spreads_allowed
from gradgauge.numerics.noise import Noise


def screen(quantity: str, got: Tensor, exact: Tensor, start: Tensor | None = None) -> Check | None:
    """Return a pass, or None if the judge must decide. `judge` describes the arguments.

    >>> import torch
    >>> exact = torch.linspace(1, 4, 10_000, dtype=torch.float64)
    >>> screen("value", exact.bfloat16(), exact).status
    'ok'
    >>> screen("value", (1.002 * exact).bfloat16(), exact) is None
    True
    """
    dtype, count = got.dtype, got.numel()
    if got.shape != exact.shape or not (got.is_floating_point() and count):
        return None
    flat = [x.reshape(-1) for x in (got, exact, start) if x is not None]
    size = length = l2(exact)
    if start is not None:
        length = math.hypot(*(l2(before.double().sub_(x)) for x, before in in_blocks(*flat[1:])))
    if not math.isfinite(size + length) or masked_places(exact) is not None:
        return None

    noise, own = Noise(dtype), typical_rounding(dtype)
    # Each element's least noise is `own` times its `scale`.
    times = noise.share() / own
    typical = max(times * length / math.sqrt(count), noise.smallest(dtype) / own)
    error = norm = peak = signals = along = apart = 0.0
    for mine, right, *before in in_blocks(*flat):
        signal = before[0].double().sub_(right) if before else right
        scale = signal.abs().mul_(times).clamp_min_(typical)
        scale = scale.clamp_min_(right.abs()) if before else scale
        errors = mine.double() - right
        error = math.hypot(error, l2(errors))
        norm += float(errors.div_(scale).dot(errors))
        peak = max(peak, *(abs(float(end)) for end in errors.aminmax()))
        if before or is_narrow(dtype):  # Correct rounding has no bias, so only the rest counts.
            rest, signal = (mine - right.to(dtype)).double().div_(scale), signal / scale
            signals += float(signal.dot(signal))
            along += float(rest.dot(signal))
            apart += float(rest.abs_().sum())

    norm = math.sqrt(norm / count) / own
    gain, drift = ratio(abs(along), math.sqrt(count * signals)) / own, apart / count / own
    if is_narrow(dtype):
        element = peak / (policy.ROUNDED_ONCE_ULPS * unit_roundoff(dtype))
        bias = max(gain, drift) / policy.BIAS_ROUNDINGS
    else:
        element = peak / own / spreads_allowed(count)
        of_an_update = policy.UPDATE_GAIN * precision(dtype) * math.sqrt(signals / count) / own
        bias = gain / max(of_an_update, spreads_allowed(1) / math.sqrt(count))
    used = max(norm / norm_limit(count), element, bias)
    underflows = noise.share() * size <= noise.smallest(dtype) * math.sqrt(count)
    if not (used <= 1 and math.isfinite(error)) or (underflows and size + error):
        return None
    limit = Limit("noise", norm_limit(count), "the norm of the error, in units of the noise")
    relative, floor = ratio(error, size), unit_roundoff(dtype)
    return Check(quantity, used, error=relative, noise_floor=floor, limit=limit)
