"""The server that workers are forked from. Importing this module does not import torch."""

import os
from contextlib import suppress
from functools import cache
from typing import Any

from gradgauge.core.files import cache_folder
from gradgauge.core.processes import fork_server

# None of these starts a thread pool or touches a device, which a fork would not survive.
_PRELOADED = ["gradgauge.execution.service", "gradgauge.execution.preloaded"]


@cache
def worker_context() -> Any:
    """Start the server. If this is called early, it imports torch while this process does."""
    with suppress(OSError):  # Or torch.compile's cache would go with the temporary folder.
        (compiled := cache_folder() / "torch-compile").mkdir(parents=True, exist_ok=True)
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(compiled))
    return fork_server(_PRELOADED)
