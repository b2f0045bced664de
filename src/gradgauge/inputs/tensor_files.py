"""Reading captured tensors. No format here runs code from the file."""

import pickle
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradgauge.errors import UsageError, describe
from gradgauge.inputs.call import DTYPES

_SUFFIXES = (".safetensors", ".npz", ".pt", ".pth")


def read_tensors(path: Path) -> dict[str, Tensor]:
    """By name. Nested names are joined with dots, and a list's are 0, 1 and so on."""
    if (suffix := path.suffix.lower()) not in _SUFFIXES:
        raise UsageError(f"{path} must be a {', '.join(_SUFFIXES[:-1])} or {_SUFFIXES[-1]} file")
    if not path.is_file():
        raise UsageError(f"there is no file {path}")
    try:
        stored = _read(path, suffix)
    except pickle.UnpicklingError:
        raise UsageError(
            f"{path} is damaged, or holds objects that only running its pickled code would "
            "restore. Save plain tensors: torch.save({name: tensor}, path)"
        ) from None
    except Exception as error:
        raise UsageError(f"cannot read {path}: {describe(error)}") from None
    if not (tensors := dict(_flatten("", stored, path))):
        raise UsageError(f"{path} holds no tensors")
    return tensors


def listing(tensors: Mapping[str, Tensor], most: int = 6) -> str:
    shown = [f"{name} ({describe_tensor(tensor)})" for name, tensor in tensors.items()]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if len(shown) > most else "")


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
    with np.load(path, allow_pickle=False) as archive:
        arrays = {name.removeprefix("arr_"): archive[name] for name in archive.files}
    return {
        name: torch.from_numpy(a.astype(a.dtype.newbyteorder("="))) for name, a in arrays.items()
    }


def _flatten(name: str, value: Any, path: Path) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flatten(f"{name}.{key}" if name else str(key), item, path)
    elif not isinstance(value, Tensor):
        raise UsageError(
            f"{path}: {name!r} is a {type(value).__name__}, not a tensor; pass it as an --option"
        )
    elif (
        value.is_complex()
        or value.layout != torch.strided
        or (value.is_floating_point() and value.dtype not in DTYPES.values())
    ):
        raise UsageError(
            f"{path}: {name!r} must be dense, and {', '.join(DTYPES)}, integer or bool"
        )
    else:
        yield name or "0", value.detach()
