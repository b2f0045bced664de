import os
from importlib.util import find_spec

# `nox -s triton` and `nox -s triton_ascend` run these, under the interpreter.
if not (find_spec("triton") and os.environ.get("TRITON_INTERPRET")):
    collect_ignore_glob = ["test_*.py"]
