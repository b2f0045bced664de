"""Import torch without torch-npu, which torch would load by itself and which crashes without CANN.

`gradgauge.devices` imports torch-npu when an NPU is asked for.
"""

import os
from importlib import import_module
from importlib.util import find_spec

_SWITCH = "TORCH_DEVICE_BACKEND_AUTOLOAD"
# For the processes that we start, and those that they start.
ENVIRONMENT = {_SWITCH: "0"} if find_spec("torch_npu") else {}


def _import_torch() -> None:
    before = os.environ.pop(_SWITCH, None)
    os.environ[_SWITCH] = "0"
    try:
        import_module("torch")
    finally:
        del os.environ[_SWITCH]
        if before is not None:
            os.environ[_SWITCH] = before


if ENVIRONMENT:
    _import_torch()
