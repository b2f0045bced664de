"""Where in the program a call is made: its phase, its module and its source line."""

import re
import sys
import sysconfig
import threading
from collections import Counter
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from gradgauge.core.errors import place_in_source
from gradgauge.core.torch_internals import node_number, running_node

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("purelib", "platlib"))
_MACHINERY = {"torch", "gradgauge", "torch_npu", *sys.stdlib_module_names}
ACCUMULATING = "torch::autograd::AccumulateGrad"
# The attributes in which DDP, torch.compile, FSDP, checkpointing and Lightning hold a module.
_WRAPPED = re.compile(r"(?:^|\.)(?:module|_orig_mod|_\w+_wrapped_module|_forward_module)(?=\.|$)")


class Site(NamedTuple):
    phase: str  # "forward", "backward" or "optimizer"
    module: str  # In the optimizer, the parameter.
    location: str  # The innermost line of the user's own code.
    library_location: str  # A line further in, if an installed library made the call.

    @property
    def line(self) -> str:
        lines = filter(None, (self.library_location, self.location))
        return ", called from ".join(lines)


class Sites:
    def __init__(self) -> None:
        self.compiled = False  # Whether code under torch.compile has made a call.
        self._names = WeakKeyDictionary[nn.Module, str]()
        self._owners = WeakKeyDictionary[Any, str]()  # The parameter that each storage belongs to.
        self._stack, self._makers = threading.local(), dict[int, Site]()
        self._roots = Counter[str]()

    @property
    def paths(self) -> list[str]:
        """The modules that this thread is in, from the outermost."""
        paths: list[str] = vars(self._stack).setdefault("paths", [])
        return paths

    def enter(self, module: nn.Module) -> str:
        self.paths.append(path := self.name(module))
        return path

    def name(self, module: nn.Module) -> str:
        """Return its path, which starts with the class of the outermost module."""
        if module not in self._names:
            root = ".".join([*self.paths[-1:], type(module).__name__])
            # A loss without weights is often made anew for each call, and keeps its name.
            if next(module.parameters(), None) is not None:
                self._roots[root] += 1
                root += f"#{self._roots[root]}" * (self._roots[root] > 1)
            self._names |= {each: joined(root, path) for path, each in module.named_modules()}
            for path, parameter in module.named_parameters():
                self.own([parameter], joined(root, path))
        return self._names[module]

    def note_state(self, optimizer: Any) -> None:
        """A parameter's gradient and state go by its name."""
        for parameter in weights_of(optimizer):
            state = optimizer.state.get(parameter, {})
            own = [parameter.grad, *(state.values() if isinstance(state, dict) else ())]
            self.own(own, self.owner([parameter]))

    def owner(self, tensors: Iterable[Tensor]) -> str:
        names = (self._owners.get(storage) for storage in storages(tensors))
        return next(filter(None, names), "")

    def here(self, *, stepping: bool) -> Site:
        """A backward call is placed where the forward call that it belongs to was made."""
        node: Any = running_node()
        paths, lines = self.paths, self._lines(sys._getframe(1))
        if node is None:
            phase = "optimizer" if stepping and not paths else "forward"
            site = Site(phase, paths[-1] if paths else "", *lines)
            self._makers.setdefault(node_number(), site)
            return site
        if node.name() == ACCUMULATING:
            return Site("backward", self.owner([node.variable]), *lines)
        if paths:  # A checkpoint computes its forward pass again.
            return self._makers.setdefault(
                node_number(), Site("backward", paths[-1], *lines)
            )._replace(phase="backward", module=paths[-1])
        maker = self._makers.get(node_number(node), Site("", "", *lines))
        # A custom backward pass and a hook have lines of their own.
        return Site(
            "backward", maker.module, lines[0] or maker.location, lines[1] or maker.library_location
        )

    def forget_graph(self) -> None:
        self._makers.clear()

    def own(self, tensors: Iterable[Any], name: str) -> None:
        self._owners.update(dict.fromkeys(storages(tensors), name) if name else {})

    def _lines(self, frame: FrameType | None) -> tuple[str, str]:
        library = ""
        while frame is not None:
            code = frame.f_code
            if code.co_name == "_engine_run_backward":  # The rest is the call of `backward`.
                break
            self.compiled |= code.co_name == "compile_wrapper"
            if str(frame.f_globals.get("__name__")).partition(".")[0] not in _MACHINERY:
                installed, line = _line(code.co_filename, frame.f_lineno)
                if not installed:
                    return line, library
                library = library or line
            frame = frame.f_back
        return "", library


def is_a_wrapper(module: nn.Module) -> bool:
    """Tell whether it only holds the user's module, and has no place in that module's path."""
    return any(_WRAPPED.fullmatch(name) for name, _ in module.named_children()) and (
        len(list(module.children())) == 1 and next(module.parameters(False), None) is None
    )


def unwrapped(module: nn.Module) -> nn.Module:
    return unwrapped(next(module.children())) if is_a_wrapper(module) else module


def joined(root: str, path: str) -> str:
    """Return a module's or a parameter's whole path, without the wrappers in it."""
    return ".".join(filter(None, (root, _WRAPPED.sub("", path).lstrip("."))))


def weights_of(optimizer: Any) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def storages(values: Iterable[Any]) -> list[Any]:
    plain = (x for x in values if type(x) in (Tensor, nn.Parameter) and not x.is_nested)
    return [x.untyped_storage() for x in plain if str(x.layout) == "torch.strided"]


@cache
def _line(file: str, line: int) -> tuple[bool, str]:
    for folder in (folder for folder in _INSTALLED if file.startswith(folder)):
        return True, f"{Path(file).relative_to(folder).as_posix()}:{line}"
    _, installed, rest = file.rpartition("site-packages/")
    return (True, f"{rest}:{line}") if installed else (False, place_in_source(file, line))
