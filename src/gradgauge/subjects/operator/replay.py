"""Calling one of torch's operators again: as it was called, or in float64 on the CPU."""

from collections.abc import Callable, Collection, Mapping
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from gradgauge.core.call import Call, named_leaves
from gradgauge.core.snapshots import placed, widened
from gradgauge.core.torch_internals import decomposition, leaves, schema_arguments, written_names
from gradgauge.devices.oracles.formula import Unsupported
from gradgauge.numerics.arithmetic import Float64
from gradgauge.numerics.noisy import Rounding
from gradgauge.subjects.operator.sandbox import NotReplayable, Sandbox, communicates, sandboxed

AFTER = " after the call"
Results = dict[str, Tensor]  # What it returns and what it overwrites, by the names of their checks.
# These name a dtype or a device that a replay does not have.
SWITCHES = ("half_to_float", "pin_memory")
RANDOM = "it draws random numbers"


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


def _in_order(given: dict[str, Any], results: Results) -> Results:
    if given["sorted"]:
        return results
    (first, values), (second, indices) = results.items()
    order = indices.argsort(given["dim"])
    return {first: values.gather(given["dim"], order), second: indices.gather(given["dim"], order)}


def _summed_over_broadcasts(given: dict[str, Any], results: Results) -> Results:
    shapes = {"value[0]": given["self"].shape, "value[1]": given["other"].shape}
    return {
        name: x.reshape(shape) if x.numel() == shape.numel() else _summed(x, shape)
        for name, x in results.items()
        for shape in [shapes[name]]
    }


def _summed(x: Tensor, shape: torch.Size) -> Tensor:
    return x.double().sum_to_size(shape).to(x.dtype)


# So are the order of unsorted results, and whether a gradient is left for autograd to sum.
_FREE_ARRANGEMENTS = {"aten.topk": _in_order, "aten.matmul_backward": _summed_over_broadcasts}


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


def comparable(operation: Any, call: Call, results: Results) -> Results:
    """Replace the results that a kernel may choose freely by what they have to multiply out to."""
    if free := _FREE_ARRANGEMENTS.get(str(operation.overloadpacket)):
        return free(_defaults(operation) | call.inputs, results)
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
    names = _defaults(operation)
    if "keep_prob" in names or "dropout_p" in names:  # Attention, or its backward pass.
        given = names | call.inputs
        return bool(given.get("keep_prob", 1) != 1 or given.get("dropout_p"))
    if torch.Tag.nondeterministic_seeded not in operation.tags:
        return False
    given = names | call.inputs  # Recurrent layers have the tag even without dropout.
    return not any(given[name] == 0 for name in ("dropout", "train") if name in given)


def why_not_replayable(operation: Any, call: Call) -> str:
    if communicates(operation):
        return "it communicates with other processes"
    if draws(operation, call):
        return RANDOM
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


def in_float64(
    operation: Any,
    call: Call,
    rounding: Rounding | None = None,
    formula: Callable[..., Any] | None = None,
) -> Results:
    """Return the exact results of a call whose tensors are in double precision and may change.

    With `rounding`, the operator has the errors of one operation, whatever code is behind it. A
    `formula` takes the place of the CPU's kernel.
    """
    inputs = {n: False if n in SWITCHES and x else x for n, x in call.inputs.items()}
    call = call.replacing(inputs)
    run = partial(_by_formula, formula) if formula else partial(run_on_cpu, operation)
    args, kwargs = tuple(call.args.values()), dict(call.kwargs)
    if rounding is None:
        value = run(args, kwargs)
    else:
        value = rounding.operate(operation, args, kwargs, run, Float64(rounding=rounding), formula)
    return comparable(operation, call, results_of(operation, call, value))


def _by_formula(formula: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    with Sandbox((args, kwargs)):
        try:
            return formula(*args, **kwargs)
        except Unsupported as error:
            raise NotReplayable(str(error)) from None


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
            raise NotReplayable(RANDOM)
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
