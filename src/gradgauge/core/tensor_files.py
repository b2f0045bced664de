"""Reading captured tensors. No format here runs code from the file."""

import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gradgauge.core.call import ALL_DTYPES, Call, Inputs, named_leaves
from gradgauge.core.errors import UsageError, describe, some_of
from gradgauge.core.torch_internals import map_tensors

_SUFFIXES = (".safetensors", ".npz", ".pt", ".pth")


def read_inputs(path: Path) -> Inputs:
    """Return a file's inputs by name. The items of a list are named arg0, arg1 and so on."""
    if (suffix := path.suffix.lower()) not in _SUFFIXES:
        raise UsageError(f"{path} must be a {', '.join(_SUFFIXES[:-1])} or {_SUFFIXES[-1]} file")
    if not path.is_file():
        raise UsageError(f"there is no file {path}")
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            stored = _read(path, suffix)
        except pickle.UnpicklingError as error:
            raise UsageError(f"{path} {_why_unsafe(str(error), warned)}") from None
        except Exception as error:
            raise UsageError(f"cannot read {path}: {describe(error)}") from None
    return as_inputs(stored, str(path))


def as_inputs(given: Any, origin: str) -> Inputs:
    """Name and check the inputs in a mapping, a list or a tensor. Errors mention `origin`."""
    if not isinstance(given, Mapping):
        given = dict(enumerate(given if isinstance(given, list | tuple) else [given]))
    inputs = {re.sub(r"^(?=\d+$)", "arg", str(name)): _plain(x) for name, x in given.items()}
    if not (tensors := Call(inputs).tensors()):
        raise UsageError(f"{origin} holds no tensors")
    for name, x in tensors.items():
        odd = x.is_floating_point() and x.dtype not in ALL_DTYPES.values()
        if odd or x.is_complex() or x.layout != torch.strided:
            kinds = f"{', '.join(ALL_DTYPES)}, integer or bool"
            raise UsageError(f"{origin}: {name!r} must be dense, and {kinds}")
    return inputs


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Read a file that must hold only tensors. Nested names are joined with dots."""
    tensors = {}
    for name, value in read_inputs(path).items():
        for nested, leaf in named_leaves(name, value).items():
            if not isinstance(leaf, Tensor):
                kind = type(leaf).__name__
                raise UsageError(f"{path}: {nested!r} is a {kind}; pass it as an --option")
            tensors[re.sub(r"\['?(.*?)'?\]", r".\1", nested)] = leaf.detach()
    return tensors


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().cpu().requires_grad_(value.requires_grad)
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return map_tensors(_plain, value)


def _why_unsafe(message: str, warned: list[warnings.WarningMessage]) -> str:
    if found := re.search(r"GLOBAL ([\w.]+)", message):
        return (
            f"holds {found[1]}, which only running its pickled code would restore. Save tensors, "
            "numbers and None, in lists and dicts: torch.save({name: tensor}, path)"
        )
    protocols = (re.search(r"pickle protocol (\d+)", str(each.message)) for each in warned)
    if found := next(filter(None, protocols), None):
        return (
            f"was saved with pickle_protocol={found[1]}, which torch cannot read without running "
            "code from the file. Save it again with torch.save's default protocol."
        )
    return "is damaged, or was not written by torch.save"


def listing(tensors: Mapping[str, Tensor], most: int = 6) -> str:
    return some_of([f"{name} ({describe_tensor(x)})" for name, x in tensors.items()], most)


def describe_tensor(tensor: Tensor) -> str:
    shape = " x ".join(map(str, tensor.shape)) or "scalar"
    return f"{str(tensor.dtype).removeprefix('torch.')}, {shape}"


def _read(path: Path, suffix: str) -> Any:
    if suffix == ".safetensors":
        from safetensors.torch import load_file

        return load_file(path)
    if suffix != ".npz":
        return torch.load(path, map_location="cpu", weights_only=True)
    if not zipfile.is_zipfile(path):
        raise ValueError("it is not a zip archive, as numpy.savez writes")
    import numpy as np

    with np.load(path, allow_pickle=False) as archive:
        arrays = {name.removeprefix("arr_"): archive[name] for name in archive.files}
    return {
        name: torch.from_numpy(a.astype(a.dtype.newbyteorder("="))) for name, a in arrays.items()
    }
