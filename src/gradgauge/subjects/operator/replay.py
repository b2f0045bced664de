"""Calling one of torch's operators again: as it was called, or in float64 on the CPU."""

from collections.abc import Callable, Collection, Mapping
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from gradgauge.core.call import Call, named_leaves
from gradgauge.core.snapshots import placed, widened
from gradgauge.core.torch_internals import decomposition, leaves, schema_arguments, written_names
from gradgauge.numerics.arithmetic import Float64
from gradgauge.numerics.noisy import Rounding
from gradgauge.subjects.operator.sandbox import NotReplayable, Sandbox, communicates, sandboxed

AFTER = " after the call"
Results = dict[str, Tensor]  # What it returns and what it overwrites, by the names of their checks.
# These name a dtype or a device that a replay does not have.
SWITCHES = ("half_to_float", "pin_memory")
_RANDOM = "it draws random numbers"


def _eigenpairs(values: Tensor, vectors: Tensor) -> Results:
    return {"V diag(w) Vᴴ": (vectors * values.unsqueeze(-2)) @ vectors.mH, "Vᴴ V": _gram(vectors)}


def _singular_triplets(u: Tensor, s: Tensor, vh: Tensor) -> Results:
    product = (u[..., : s.shape[-1]] * s.unsqueeze(-2)) @ vh[..., : s.shape[-1], :]
    return {"U diag(s) Vᴴ": product, "Uᴴ U": _gram(u), "Vᴴ V": _gram(vh.mH)}


def _gram(x: Tensor) -> Tensor:
    return x.mH @ x


# The signs and the bases of factors are a free choice, and only their products are not.
_UNIQUE_PARTS: dict[str, Callable[..., Results]] = {
    "aten._ctc_loss": lambda loss, scratch: {"value": loss},
    "aten.linalg_eig": lambda w, v: {"V diag(w) V⁻¹": (v * w.unsqueeze(-2)) @ v.pinverse()},
    "aten._linalg_eigh": lambda w, v: {"w": w} | (_eigenpairs(w, v) if v.numel() else {}),
    "aten._linalg_svd": lambda u, s, vh: (
        {"s": s} | (_singular_triplets(u, s, vh) if u.numel() else {})
    ),
    "aten.linalg_qr": lambda q, r: (
        {"Q R": q @ r, "Qᴴ Q": _gram(q)} if q.numel() else {"Rᴴ R": _gram(r)}
    ),
}


def call_of(operation: Any, args: Any, kwargs: Mapping[str, Any]) -> Call:
    return Call(dict(zip(_defaults(operation), args, strict=False)), dict(kwargs))


@cache
def _defaults(operation: Any) -> dict[str, Any]:
    return {each.name: each.default_value for each in schema_arguments(operation)}


written = cache(written_names)


def results_of(operation: Any, call: Call, value: Any) -> Results:
    """Name the results. That of an in-place operator counts once, as the overwritten argument."""
    inputs = call.inputs
    after = Call({name: inputs[name] for name in written(operation) if name in inputs}).tensors()
    known = set(map(id, after.values()))
    returned = named_leaves("value", value).items()
    found = {name: x for name, x in returned if isinstance(x, Tensor) and id(x) not in known}
    return found | {path + AFTER: x for path, x in after.items()}


def comparable(operation: Any, results: Results) -> Results:
    """Replace the results that a kernel may choose freely by what they have to multiply out to."""
    unique = _UNIQUE_PARTS.get(str(operation.overloadpacket))
    if unique is None:
        return results
    dtype = next(x.dtype for x in results.values() if x.numel() or len(results) == 1)
    parts = unique(*map(widened, results.values())).items()
    return {
        name: x.to(dtype.to_complex() if x.is_complex() else dtype.to_real()) for name, x in parts
    }


def draws(operation: Any, call: Call) -> bool:
    """Tell whether the call draws random numbers."""
    if torch.Tag.nondeterministic_seeded not in operation.tags:
        return False
    # Attention and recurrent layers have the tag even without dropout.
    given = _defaults(operation) | call.inputs
    return not any(given[name] == 0 for name in ("dropout_p", "dropout", "train") if name in given)


def why_not_replayable(operation: Any, call: Call) -> str:
    if communicates(operation):
        return "it communicates with other processes"
    if draws(operation, call):
        return _RANDOM
    if operation.overloadpacket in (torch.ops.aten.nextafter, torch.ops.aten.nextafter_):
        return "its answer depends on the dtype"
    return ""


def on_device(operation: Any, call: Call, place: str, on_cpu: Collection[str] = ()) -> Results:
    """Run the call on copies with the same dtypes and strides, and bring its results to the CPU."""

    def moved(value: Any) -> Any:
        return (
            torch.device(place)
            if isinstance(value, torch.device) and value.type != "cpu"
            else value
        )

    copies = (placed(x, "cpu" if path in on_cpu else place) for path, x in call.tensors().items())
    call = call.with_tensors(copies)
    call = call.replacing({name: moved(value) for name, value in call.inputs.items()})
    value = operation(*call.args.values(), **call.kwargs)
    return {name: x.cpu() for name, x in results_of(operation, call, value).items()}


def in_float64(operation: Any, call: Call, rounding: Rounding | None = None) -> Results:
    """Return the exact results of a call whose tensors are in double precision and may change.

    With `rounding`, the operator has the errors of one operation, whatever code is behind it.
    """
    inputs = {n: False if n in SWITCHES and x else x for n, x in call.inputs.items()}
    call, run = call.replacing(inputs), partial(run_on_cpu, operation)
    args, kwargs = tuple(call.args.values()), dict(call.kwargs)
    if rounding is None:
        value = run(args, kwargs)
    else:
        value = rounding.operate(operation, args, kwargs, run, Float64(rounding=rounding))
    return comparable(operation, results_of(operation, call, value))


def run_on_cpu(operation: Any, args: Any, kwargs: Any) -> Any:
    """Return the value of a call in double precision. It can change only its own arguments."""
    inputs, code = (args, kwargs), operation
    typed = any(isinstance(x, Tensor) and x.is_floating_point() for x in leaves(inputs))
    # The default dtype is shared with the script's other threads, so it changes only if it must.
    if typed and operation.namespace in ("aten", "prims"):
        try:
            with Sandbox(inputs):
                return operation(*args, **kwargs)
        except RuntimeError:  # As for cuDNN's operators, which have no kernel for the CPU.
            if (code := decomposition(operation)) is None:
                raise
    with sandboxed(inputs):
        random_state, value = torch.get_rng_state(), code(*args, **kwargs)
        if not torch.equal(random_state, torch.get_rng_state()):
            raise NotReplayable(_RANDOM)
    return value


def with_dtype_defaults(operation: Any, call: Call) -> Call:
    """Spell out the defaults that torch takes from the dtype, and float64 would change."""
    defaults, first = _defaults(operation), next(iter(call.inputs.values()), None)
    if not (isinstance(first, Tensor) and first.is_floating_point()):
        return call
    info, name = torch.finfo(first.dtype), operation.overloadpacket.__name__
    own: dict[str, Any] = {}
    if name.startswith("nan_to_num"):
        own = {"posinf": info.max, "neginf": info.min}
    elif "rms_norm" in name and "eps" in defaults:
        own = {"eps": torch.finfo(torch.promote_types(first.dtype, torch.float32)).eps}
    elif name == "linalg_pinv" and "rtol" in defaults and not call.inputs.get("atol"):
        rtol = info.eps * max(first.shape[-2:])
        own = {"rtol": torch.tensor(rtol) if "tensor" in operation.__name__ else rtol}
    missing = {key: value for key, value in own.items() if call.inputs.get(key) is None}
    return call.replacing(call.inputs | missing) if missing else call
