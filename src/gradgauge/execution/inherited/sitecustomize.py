"""Makes a Python that a worker starts import the same version of the code as that worker.

Python runs this file at start-up, since `Tree.pass_on` puts its folder on PYTHONPATH. The child
may be timing its own start, so this imports nothing of gradgauge.
"""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder

_FOLDER, *_PACKAGES = os.environ.get("GRADGAUGE_TREE", "").split("\n")


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] not in _PACKAGES:
            return None
        if spec := PathFinder.find_spec(name, path or [_FOLDER]):
            return spec
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)


if _PACKAGES:
    sys.meta_path.insert(0, _Finder())
    sys.path.append(_FOLDER)
