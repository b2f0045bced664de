"""Every private torch interface that the harness uses. Each has a test."""

import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch._C._profiler import _EventType
from torch.utils import _python_dispatch, _pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

# Optimizers import this on first use, which takes over a second.
SLOW_IMPORT = "torch._dynamo"
copy_on_write = torch._lazy_clone
negate_all = torch._foreach_neg_
operation_names = torch._C._dispatch_get_all_op_names
has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
custom_backend_name = torch._C._get_privateuse1_backend_name
CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
innermost_mode = _python_dispatch._get_current_dispatch_mode
function_modes: Callable[[], list[Any]] = torch.overrides._get_current_function_mode_stack
without_modes = _python_dispatch._disable_current_modes
running_node = torch._C._current_autograd_node
in_a_transform = torch._C._are_functorch_transforms_active
# torch's pytrees take longer than a small operation does, so the usual types bypass them.
_LEAVES = (Tensor, int, float, str, type(None), torch.dtype)


def leaves(tree: Any) -> list[Any]:
    if isinstance(tree, _LEAVES):
        return [tree]
    if type(tree) in (list, tuple, dict):
        parts = tree.values() if type(tree) is dict else tree
        return [leaf for part in parts for leaf in leaves(part)]
    return _pytree.tree_leaves(tree)


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, tree)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, _LEAVES):
        return function(tree)
    if type(tree) in (list, tuple):
        return type(tree)([map_leaves(function, part) for part in tree])
    if type(tree) is dict:
        return {key: map_leaves(function, part) for key, part in tree.items()}
    return _pytree.tree_map(function, tree)


def unlimited_recompilation() -> AbstractContextManager[Any]:
    """Keep `torch.compile` compiling, where it would give up and run the code eagerly."""
    if SLOW_IMPORT not in sys.modules:
        return nullcontext()
    limits = dict.fromkeys(("recompile_limit", "accumulated_recompile_limit"), sys.maxsize)
    patched: AbstractContextManager[Any] = torch._dynamo.config.patch(limits)
    return patched


def version(tensor: Tensor) -> int:
    """Return how often a tensor has been written in place."""
    return tensor._version


def inner_tensors(tensor: Tensor) -> list[Tensor]:
    """Return the tensors that store a sparse or quantised one. A plain tensor stores itself."""
    if flatten := getattr(tensor, "__tensor_flatten__", None):
        return [inner for name in flatten()[0] for inner in inner_tensors(getattr(tensor, name))]
    return [tensor._indices(), tensor._values()] if tensor.is_sparse else [tensor]


def operator_arguments(target: Any) -> list[str] | None:
    """Return the names of a `torch.library` operator's arguments, or None for another callable."""
    operator = getattr(target, "_opoverload", target)
    if isinstance(operator, torch._ops.OpOverloadPacket):
        operator = getattr(operator, operator.overloads()[0])
    if not isinstance(operator, torch._ops.OpOverload) or operator.namespace == "aten":
        return None
    return [argument.name for argument in operator._schema.arguments]


def written_arguments(operation: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    declared = operation._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    return [
        given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write
    ]


def schema_arguments(operation: Any) -> list[Any]:
    """Return the arguments, each with a `name`, a `default_value`, `kwarg_only` and `is_out`."""
    return list(operation._schema.arguments)


def written_names(operation: Any) -> list[str]:
    """Return the names of the arguments that an operation writes.

    Batch normalisation writes its running statistics, although its schema does not say so.
    """
    return [
        each.name
        for each in operation._schema.arguments
        if (each.alias_info and each.alias_info.is_write) or each.name.startswith("running_")
    ]


def decomposition(operation: Any) -> Callable[..., Any] | None:
    """Return torch's function that computes the operation from simpler ones, if there is one."""
    from torch._decomp import decomposition_table

    return decomposition_table.get(operation)


def kernel_files(operation: Any) -> set[str]:
    """Return the Python files that have registered a kernel for any overload of the operator."""
    name = str(operation.overloadpacket).replace(".", "::")
    if defined := torch._library.custom_ops.OPDEFS.get(name):
        return {inspect.getfile(inspect.unwrap(defined._init_fn))}
    overloads = (
        f"{name}.{n}".removesuffix(".default") for n in operation.overloadpacket.overloads()
    )
    table = "".join(map(torch._C._dispatch_dump, overloads))
    return set(re.findall(r"^(?!Meta)\S+: registered at (.*\.py):\d+", table, re.M))


def node_number(node: Any = None) -> int:
    """Return autograd's serial number of a node, or by default that of the newest node."""
    return int(node._sequence_nr() if node else torch._C._autograd._get_sequence_nr() - 1)


def keywords_of_hooked_call() -> dict[str, Any]:
    """Return the keyword arguments of the module call that a global forward pre-hook is in."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    calls = (frame for frame in frames if frame.f_globals is vars(torch.nn.modules.module))
    return dict(next(calls).f_locals.get("kwargs", {}))


@contextmanager
def intercepting_compilation(intercept: Callable[..., Any]) -> Iterator[None]:
    """Let `intercept(graph, compile)` replace each call of a back end of `torch.compile`."""
    from torch._dynamo.output_graph import OutputGraph

    original = OutputGraph.call_user_compiler

    def call(output: Any, graph: Any, *args: Any) -> Any:
        return intercept(graph, lambda given: original(output, given, *args))

    torch.compiler.reset()  # What has been compiled already would go unseen.
    setattr(OutputGraph, "call_user_compiler", call)  # noqa: B010
    try:
        yield
    finally:
        setattr(OutputGraph, "call_user_compiler", original)  # noqa: B010


@contextmanager
def intercepting_functions(intercept: Callable[..., Any]) -> Iterator[None]:
    """Let `intercept(cls, apply, *args)` replace every `Function.apply`, even one bound earlier."""
    base: Any = torch.autograd.function._SingleLevelFunction

    def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
        return intercept(cls, super(base, cls).apply, *args, **kwargs)

    base.apply = classmethod(apply)
    try:
        yield
    finally:
        del base.apply


@contextmanager
def intercepting_backward(intercept: Callable[..., Any]) -> Iterator[None]:
    """Let `intercept(outputs, run)` replace each backward pass, also that of `autograd.grad`."""
    autograd: Any = torch.autograd
    original = autograd._engine_run_backward

    def run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        return intercept(outputs, lambda: original(outputs, *args, **kwargs))

    autograd._engine_run_backward = run_backward
    try:
        yield
    finally:
        autograd._engine_run_backward = original


@contextmanager
def observing_clipping(observe: Callable[[list[Tensor], float, Tensor], None]) -> Iterator[None]:
    """Call `observe(parameters, max_norm, total_norm)` whenever `clip_grad_norm_` clips."""
    module: Any = torch.nn.utils.clip_grad
    original = module._clip_grads_with_norm_

    def clip(parameters: Any, max_norm: float, total_norm: Tensor, *args: Any) -> Any:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        observe(parameters, max_norm, total_norm)
        return original(parameters, max_norm, total_norm, *args)

    module._clip_grads_with_norm_ = clip
    try:
        yield
    finally:
        module._clip_grads_with_norm_ = original


def constant_factor(x: Tensor) -> float:
    """Return c if the last thing done to a scalar was to multiply it by a constant c, or else 1."""
    node: Any = x.grad_fn
    if node is None or node.name() != "MulBackward0":
        return 1.0
    saved = [each for each in (node._saved_self, node._saved_other) if each is not None]
    return float(saved[0]) if len(saved) == 1 else 1.0


def shift_initial_seed(by: int) -> None:
    """Change the CPU generator's note of its seed, which is in its state but affects no draw."""
    state = torch.get_rng_state()
    seed = ((torch.initial_seed() + by) % 2**64).to_bytes(8, sys.byteorder)
    state[:8] = state.new_tensor(list(seed))
    torch.set_rng_state(state)


def unboxed(value: Any) -> Any:
    """Return the process group or the pending work that a collective operation has as an object."""
    name = str(value._type()).rpartition(".")[2] if isinstance(value, torch.ScriptObject) else ""
    known = name in ("ProcessGroup", "Work")
    return getattr(torch.distributed, name).unbox(value) if known else value


def operator_behind(function: Any, args: Any) -> tuple[Any, Any, dict[str, Any]] | None:
    """Return the operator and its arguments, if `register_autograd` has generated this Function."""
    if not function.__name__.startswith("GeneratedBackwardFor_"):
        return None
    operator = inspect.getclosurevars(function.forward).nonlocals.get("op")
    return operator and (operator, args[:-1], args[-1].keyword_only_args)


def allocations(profile: Any) -> list[tuple[int, int]]:
    """Return each block's address and size in time order. A freed block has a negative size."""

    def within(events: Iterable[Any]) -> Iterator[Any]:
        for event in events:
            if event.tag == _EventType.Allocation:
                yield event
            yield from within(event.children)

    events = within(profile.kineto_results.experimental_event_tree())
    ordered = sorted(events, key=lambda event: event.start_time_ns)
    return [(event.extra_fields.ptr, event.extra_fields.alloc_size) for event in ordered]


def register_backend(name: str, module: ModuleType) -> None:
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

    _setup_privateuseone_for_python_backend(name, backend_module=module)


def empty_backend_tensor(dtype: torch.dtype) -> Tensor:
    return torch._C._acc.create_empty_tensor((0,), dtype)


def storage_at(address: int, device: str, size: int) -> Any:
    return torch._C._construct_storage_from_data_pointer(address, torch.device(device), size)
