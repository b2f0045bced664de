"""Files in the form of KernelBench (Ouyang et al., 2025).

A problem has the class `Model` and the functions `get_inputs` and `get_init_inputs`. A solution has
the class `ModelNew`. Nothing here imports them.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gradgauge.core.errors import UsageError
from gradgauge.subjects.targets import Target

_CLASSES = ("Model", "ModelNew")


def names_code(inputs: object) -> bool:
    """Tell whether `--inputs` names a function or a file of code, and no file of tensors."""
    text = str(inputs)
    tensors = re.search(r"\.(pt|pth|npz|safetensors)$", text, re.IGNORECASE)
    return bool(re.search(r"\.py$|:[\w.]+$", text)) and not tensors


def completed(
    subjects: Sequence[Target], against: Target | None, inputs: Any
) -> tuple[list[Target], Target | None, Any]:
    """Name the classes and the function that bare files stand for, and find missing inputs."""
    files = [each for each in (inputs, *subjects) if _is_a_file(each)]
    subjects = [
        f"{each}:{'ModelNew' if _defines(each, 'ModelNew') else 'Model'}"
        if _is_a_file(each)
        else each
        for each in subjects
    ]
    if against is None:
        problems = (file for file in files if _defines(file, "Model"))
        against = next((f"{f}:Model" for f in problems if f"{f}:Model" not in subjects), None)
    elif _is_a_file(against):
        against = f"{against}:Model"
    if inputs is None:
        place, _, name = _path(against or subjects[0]).rpartition(":")
        if name not in _CLASSES:
            raise UsageError(
                "a function needs --inputs: a file with a tensor for each of its inputs, or "
                "MODULE:NAME of a function that makes them"
            )
        inputs = f"{place}:get_inputs"
    return subjects, against, f"{inputs}:get_inputs" if _is_a_file(inputs) else inputs


def _is_a_file(target: object) -> bool:
    return isinstance(target, str | Path) and str(target).endswith(".py")


def _defines(file: Any, name: str) -> bool:
    try:
        code = Path(file).read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from None
    return bool(re.search(rf"(?m)^\W*(class\s+{name}\b|{name}\s*=)".encode(), code))


def _path(target: Target) -> str:
    if isinstance(target, str):
        return target
    return f"{getattr(target, '__module__', '')}:{getattr(target, '__name__', '')}"
