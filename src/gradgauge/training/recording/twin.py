"""The float64 twin of a training run.

Each operation of the real run is made a second time, in float64 on the CPU, on the twin's own
earlier results. So the twin computes what the program means, without its rounding. It takes the
same branches as the real run, and starts from the same weights, batches and random numbers.

Two runs of one formula then have the same twin to about 15 digits, however their sums are ordered
and whatever their dtypes. That even holds where rounding flips a ReLU in a real run.

Where the twin cannot follow, it goes on from the real values, and its results count as blurred.
That happens at a kernel that has no float64 form, and at a number that has passed through Python.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gradgauge.core.call import Call
from gradgauge.core.errors import command_failure
from gradgauge.core.snapshots import is_plain
from gradgauge.core.tensors import ratio
from gradgauge.core.torch_internals import (
    TorchDispatchMode,
    leaves,
    map_leaves,
    running_node,
    schema_arguments,
)
from gradgauge.devices import name_of, settled
from gradgauge.numerics import policy
from gradgauge.results.recordings import DIGEST_MODULUS, REDRAWN, Point, Step
from gradgauge.subjects.operator import replay
from gradgauge.subjects.operator.formulas import formulas_for
from gradgauge.training.dispatching import (
    ALLOCATES,
    LOSS,
    Devices,
    has_no_values,
    is_passive,
    wraps_tensors,
)
from gradgauge.training.recording import collectives, sketches
from gradgauge.training.recording.draws import Draws
from gradgauge.training.recording.shadows import (
    UNSEEN,
    Shadows,
    Trail,
    format_of,
    is_inexact,
    merged,
    wide,
)
from gradgauge.training.sites import Sites
from gradgauge.training.watcher import Watch

_aten = torch.ops.aten
_COPIES = (_aten._to_copy.default, _aten.clone.default)
_TAKES_ONLY_A_SHAPE = re.compile(r"aten\.(new_\w+|\w+_like|zero_|fill_)\.")
_KINKED = re.compile(
    r"aten\.((threshold|leaky_relu|hard\w+|\w*shrink|_prelu_kernel|elu)_backward|si?gn|floor|ceil|"
    r"round|trunc|_foreach_sign)_?\."
)
_OF_GRADSCALER = ("grad_scale", "found_inf", "inv_scale")  # Kernels want these in float32.
_LONGEST_CONSTANT = 9  # In characters. A number that a script has computed is longer.


class Twin(TorchDispatchMode):
    """`known` are patterns for the operations whose real results it takes as they are."""

    supports_higher_order_operators = True

    def __init__(self, watch: Watch, sites: Sites, known: Sequence[str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.shadows, self.devices, self.step = Shadows(), Devices(), Step()
        self.draws, self.collectives = Draws(self.devices), collectives.Collectives()
        self.has_begun, self.loss_line = False, ""  # Whether a module has been called yet.
        self._watch, self._sites, self._known = watch, sites, known
        self.done: list[Step] = []
        self._places: dict[object, int] = {}
        self.in_python = Trail()  # The error of the numbers that the script has read.
        self._constants: set[float] = set()

    def begin_step_if_due(self) -> None:
        """Begin another step, if an optimizer has ended this one."""
        if self.step.number:
            self.done.append(self.step)
            self.step, self._places = Step(), {}
            self.in_python, self.loss_line = Trail(), ""
            self.shadows.next_step()
            self.draws.next_step()

    def put(self, point: Point) -> None:
        """Add a point to the step, in the place of any that it has of that name."""
        self._places.setdefault(point.key, len(self._places))
        self.step.points[point.key] = point

    def add(self, point: Point, made: Sequence[Tensor] = ()) -> None:
        """Add a point to the step. All that is computed from `made` will have it behind it."""
        self.step.add(point)
        bit = 1 << self._places.setdefault(point.key, len(self._places))
        for x in made:
            trail = self.shadows.trail(x)
            self.shadows.note(x, replace(trail, behind=trail.behind | bit, nearest=bit))

    def described(self, point: Point, x: Tensor) -> Point:
        """Return the point with the history of the tensor that it sums up."""
        history = asdict(self.shadows.trail(x))
        history["line"] = point.line or history["line"]
        if point.kind not in ("batch", "output", "loss"):  # Only these are followed back.
            del history["nearest"]
        return replace(point, **history)

    def here(self) -> str:
        return self._sites.here(stepping=self._watch.stepping).line

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._watch.active:
            return func(*args, **kwargs)
        if wraps_tensors(types):
            return NotImplemented
        if not hasattr(func, "overloadpacket"):
            value = func(*args, **kwargs)
            for x in _tensors(value):
                self.shadows.lose(x, f"{func.__name__}, which runs a graph of its own")
            return value
        if is_passive(func):
            return self._pass_on(func, args, func(*args, **kwargs))
        if any(map(has_no_values, _tensors((args, kwargs)))):
            return func(*args, **kwargs)
        if settled.is_a_fused_dropout(func, args):
            with self:
                return settled.plain_dropout(func, args)
        call = replay.call_of(func, args, kwargs)
        return self._draw(func, call) if replay.draws(func, call) else self._follow(func, call)

    @property
    def _is_inside(self) -> bool:
        """Whether a module, a backward pass or an optimizer is running."""
        return bool(self._sites.paths or self._watch.stepping or running_node() is not None)

    def _pass_on(self, func: Any, args: Any, value: Any) -> Any:
        if func is _aten._local_scalar_dense.default and self.shadows.has(args[0]):
            exact = self.shadows.exact(args[0]).item()
            why = f"a number that has passed through Python, at {self.here()}"
            self.in_python = self.in_python.blurred(
                why, min(ratio(abs(value - exact), abs(exact)), 1)
            )
            self.step.flipped |= isinstance(value, int) and value != exact
        elif _allocates(func) and self._is_inside:
            # This stands only if no operation that is seen writes to it.
            self.shadows.note(value, Trail(self.here(), why_blurred=UNSEEN))
        return value

    def _follow(self, func: Any, call: Call) -> Any:
        shadows, name = self.shadows, func.overloadpacket.__name__
        inputs = _tensors(call.inputs)
        written = _tensors([call.inputs.get(each) for each in _written(func)])
        twin_call = None
        if self._is_followed(func, call, inputs):
            twin_call = self._in_float64(func, call, written)
        if _is_a_loss(func) and running_node() is None and torch.is_grad_enabled():
            self._note_loss(call.inputs.get("target"))
        trails = self._trails_of(func, call, inputs)
        value = func(*call.args.values(), **call.kwargs)
        try:
            if func.namespace == "c10d":
                collectives.wait_for(value)
            given = {x.untyped_storage() for x in inputs if is_plain(x)}
            made = [
                x for x in _tensors(value) if not is_plain(x) or x.untyped_storage() not in given
            ]
            if any(map(has_no_values, made)):
                return value
            trail = self._trail(func, call, trails, [*made, *written])
            if twin_call is None and any(x.numel() == 1 and is_inexact(x) for x in made):
                twin_call = self._in_float64(func, call, written)  # Such as a weight of the loss.
            if twin_call is not None and not self._run_twin(func, call, twin_call, value, made):
                trail = trail.blurred(f"{func.overloadpacket}, at {trail.line}")
                for x in (*made, *written):
                    shadows.drop(x)
            for x in (*made, *written):
                shadows.note(x, trail)
            if "non_finite_check" in name:
                self.step.skipped |= bool(call.inputs["found_inf"])
        except Exception as error:  # The script must go on.
            self._watch.doubt(f"{func} was not recorded: {command_failure(error)}")
        return value

    def _is_followed(self, func: Any, call: Call, inputs: list[Tensor]) -> bool:
        """Tell whether the twin makes this call too. It leaves out the preparation of the data."""
        if any(map(self.shadows.has, inputs)):
            return True
        floats = [x for x in inputs if is_inexact(x)]
        if func.namespace == "c10d":  # Every rank must come to the same answer.
            return bool(floats)
        if self._is_inside or (torch.is_grad_enabled() and any(x.requires_grad for x in floats)):
            return True
        # The twin keeps the digits that a cast to a narrow dtype throws away.
        target = call.kwargs.get("dtype") if func in _COPIES else None
        target = inputs[0].dtype if func is _aten.copy_.default else target
        narrow = target is not None and target.is_floating_point and target.itemsize < 4
        return narrow and any(x.itemsize > target.itemsize for x in floats)  # type: ignore[union-attr]

    def _in_float64(self, func: Any, call: Call, written: list[Tensor]) -> Call:
        """Return the twin's arguments. Those that the call writes to are views of shadows."""
        targets = set(map(id, written))

        def convert(x: Any) -> Any:
            if isinstance(x, Tensor) and is_plain(x):
                return self.shadows.exact(x, writable=id(x) in targets)
            if isinstance(x, torch.device):
                return torch.device("cpu")
            return wide(x) if isinstance(x, torch.dtype) else x

        inputs, outs = dict[str, Any](), _outs(func)
        for name, given in replay.with_dtype_defaults(func, call).inputs.items():
            if name in _OF_GRADSCALER and isinstance(given, Tensor):
                inputs[name] = given.to("cpu", copy=True)
            elif name in outs and isinstance(given, Tensor):  # The real call may resize it.
                self.shadows.verify(given)
                inputs[name] = torch.empty(0, dtype=wide(given.dtype), device="cpu")
            else:
                inputs[name] = (
                    False if name in replay.SWITCHES and given else map_leaves(convert, given)
                )
        return call.replacing(inputs)

    def _trails_of(self, func: Any, call: Call, inputs: list[Tensor]) -> list[Trail]:
        """Return the trails of the inputs whose values are read."""
        if _takes_only_a_shape(func):
            return []
        overwritten = [call.inputs.get(name) for name in _outs(func)]
        overwritten += inputs[:1] if func is _aten.copy_.default or func.namespace == "c10d" else []
        trails = []
        for x in inputs:
            trail = self.shadows.trail(x)
            if trail.why_blurred and not trail.blur:  # No operation has filled it.
                if any(x is each for each in overwritten) or not is_inexact(x):
                    continue
                trail = replace(trail, work=format_of(x)).blurred(f"{UNSEEN}, at {trail.line}")
            trails.append(trail)
        return trails

    def _trail(self, func: Any, call: Call, trails: list[Trail], results: list[Tensor]) -> Trail:
        formats = set(map(format_of, results))
        if "float32" in formats:
            formats.add(self.devices.reduced_precision(func, results[0].device) or "float32")
        # A long number that is new may have been computed from one that the script has read.
        numbers = {x for x in leaves(call.inputs) if isinstance(x, float)} - self._constants
        if not self.in_python.blur:
            self._constants |= numbers
        elif any(len(repr(x)) > _LONGEST_CONSTANT for x in numbers):
            trails = [*trails, self.in_python]
        return merged(trails, self.here(), *formats)

    def _run_twin(self, func: Any, call: Call, twin: Call, value: Any, made: list[Tensor]) -> bool:
        """Make the twin's call and keep its results. Return whether that has worked."""
        results, name = _tensors(value), str(func.overloadpacket)
        inputs = _tensors(call.inputs)
        if not any(map(is_inexact, (*inputs, *results))) and not any(map(self.shadows.has, inputs)):
            return True
        if not all(map(is_plain, (*inputs, *results))) or any(
            fnmatchcase(name, pattern) for pattern in self._known
        ):
            return False
        if func in _COPIES and self.shadows.has(inputs[0]) and _is_a_cast(inputs[0], value):
            self.shadows.take(value, twin.args["self"], shared=True)
            return True
        try:
            exact = self._exact_value(func, twin, results)
        except Exception:
            return False
        for x in _tensors([call.inputs.get(each) for each in _written(func)]):
            self.shadows.confirm(x)
        fresh = set(map(id, made))
        fresh |= {id(call.inputs.get(each)) for each in _outs(func)}
        for number, (got, want) in enumerate(zip(leaves(value), leaves(exact), strict=False)):
            if not isinstance(got, Tensor) or id(got) not in fresh:
                continue
            if isinstance(want, Tensor) and want.shape == got.shape:
                self._keep(func, got, want, inputs)
            elif "matmul_backward" in name and isinstance(want, Tensor):
                # Autograd sums this over its broadcast axes, which the formula has done already.
                self.shadows.take(got, want.expand(got.shape) * (want.numel() / got.numel()))
            elif not number:  # What a kernel keeps for its backward pass is its own affair.
                self.step.kinks = self.step.flipped = True
                return False
        for x in _tensors([call.inputs.get(each) for each in _OF_GRADSCALER]):
            self.shadows.drop(x)
        return True

    def _exact_value(self, func: Any, twin: Call, results: list[Tensor]) -> Any:
        args, kwargs = tuple(twin.args.values()), dict(twin.kwargs)
        if func.namespace == "c10d":
            return self.collectives.run(func, args, kwargs)
        if func is _aten._amp_foreach_non_finite_check_and_unscale_.default:
            return _aten._foreach_mul_(args[0], float(args[2]))
        if func.overloadpacket is _aten._amp_update_scale_:
            return None
        if results and is_inexact(results[0]) and not any(map(is_inexact, _tensors(args))):
            if "dtype" in _names(func):
                kwargs["dtype"] = wide(results[0].dtype)
            elif args and isinstance(args[0], Tensor):  # Integers would give the default dtype.
                args = (args[0].double(), *args[1:])
        device = name_of(next((x.device for x in results if not x.is_cpu), torch.device("cpu")))
        if formula := next((f for f in formulas_for(func, device) if not f.convention), None):
            return formula.compute(*args, **kwargs)
        if func.namespace == "aten":
            try:
                return func(*args, **kwargs)
            except RuntimeError:
                pass  # A card's own operator has no kernel for the CPU.
        return replay.run_on_cpu(func, args, kwargs)

    def _keep(self, func: Any, got: Tensor, want: Tensor, inputs: list[Tensor]) -> None:
        if is_inexact(got):
            self.shadows.take(got, want)
            if _is_kinked(func):
                self.step.kinks = True
                self.step.flipped = self.step.flipped or _jumps(got, want)
        elif torch.equal(got.cpu(), want.to(got.dtype)):
            computed = any(is_inexact(x) and self.shadows.trail(x).behind for x in inputs)
            self.step.kinks |= computed and got.numel() > 1
        else:
            self.shadows.take(got, want)
            self.step.kinks = self.step.flipped = True

    def _note_loss(self, labels: Any) -> None:
        self.loss_line = self.here()
        if isinstance(labels, Tensor) and is_plain(labels) and not is_inexact(labels):
            classes = labels.cpu().long().flatten()
            found = int((sketches.scrambled(classes[classes >= 0] + 1) >> 24).sum())
            point = Point("batch", "the labels of the loss", digest=found % DIGEST_MODULUS)
            self.add(self.described(point, labels), [labels])

    def _draw(self, func: Any, call: Call) -> Any:
        args, kwargs = tuple(call.args.values()), call.kwargs
        inside, line = self._is_inside, self.here()
        if not inside:  # It is for the next batch.
            self.begin_step_if_due()
        is_dropout = func is _aten.bernoulli_.float and kwargs.get("generator") is None
        if is_dropout and (inside or self.draws.in_a_pass):
            mask, point = self.draws.mask(args[0], call.inputs.get("p", 0.5))
            with self:
                value = args[0].copy_(mask)
            self.shadows.note(value, Trail(line, work=format_of(value)))
            if running_node() is not None:
                point = replace(point, name=REDRAWN)
            if point.digest:
                self.add(replace(point, line=line), [value])
            return value
        inputs = _tensors(call.inputs)
        trails = [] if _written(func) else self._trails_of(func, call, inputs)
        value = settled.drawn_on_the_host(func, args, kwargs)
        results = [x for x in _tensors(value) if is_plain(x) and not has_no_values(x)]
        formats = set(map(format_of, results))
        trail = merged([*trails, *(Trail(leaf=each) for each in formats)], line, *formats)
        if trails and any(map(self.shadows.has, inputs)):
            trail = trail.blurred(f"{func.overloadpacket}, which draws random numbers, at {line}")
        for x in results:
            self.shadows.drop(x)
            self.shadows.note(x, trail)
        if results and running_node() is None and (self.has_begun or not _written(func)):
            self._note_draw(str(func.overloadpacket), results, inside, line)
        return value

    def _note_draw(self, name: str, results: list[Tensor], inside: bool, line: str) -> None:
        name += f" in {self._sites.paths[-1]}" if self._sites.paths else ""
        earlier = self.step.points.get(("draw", name), Point("draw", name))
        point = Point("draw", name, line, rows=results[0].numel(), facts={"inside": float(inside)})
        digest = sketches.digest(earlier.rows, results[0])
        portions = sketches.digest(earlier.rows, results[0].shape)
        self.add(replace(point, digest=digest, portions=portions), results)


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in leaves(tree) if isinstance(x, Tensor)]


def _is_a_cast(source: Tensor, result: Tensor) -> bool:
    whole = source.numel() * source.itemsize == source.untyped_storage().nbytes()
    floats = source.is_floating_point() and result.is_floating_point()
    return whole and floats and source.stride() == result.stride()


def _jumps(got: Tensor, want: Tensor) -> bool:
    """Tell whether an element that is not tiny is plainly another than the twin's."""
    least = want.abs().mean() * policy.UNMEASURED_CHANGE
    return bool(((got.cpu() - want).abs_() > policy.PLAINLY_WRONG * want.abs() + least).any())


def _matching(pattern: re.Pattern[str]) -> Callable[[Any], bool]:
    return cache(lambda func: bool(pattern.match(str(func))))


_allocates, _is_a_loss = _matching(ALLOCATES), _matching(LOSS)
_is_kinked, _takes_only_a_shape = _matching(_KINKED), _matching(_TAKES_ONLY_A_SHAPE)


@cache
def _names(func: Any) -> list[str]:
    return [each.name for each in schema_arguments(func) if each.kwarg_only]


@cache
def _outs(func: Any) -> list[str]:
    return [each.name for each in schema_arguments(func) if each.is_out]


@cache
def _written(func: Any) -> list[str]:
    """The schemas of collective operations do not say that they write to their first argument."""
    if func.namespace == "c10d":
        return [schema_arguments(func)[0].name]
    return replay.written(func)
