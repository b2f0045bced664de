"""The fork server that workers come from, and the temporary folder that they share."""

import multiprocessing
import multiprocessing.forkserver
import multiprocessing.util
import os
import tempfile
from contextlib import suppress
from functools import cache
from typing import Any

from gradgauge.core.files import cache_folder
from gradgauge.execution import janitor

# None of these starts a thread pool or touches a device.
_PRELOADED = ["gradgauge.execution.service", "gradgauge.execution.preloaded"]
# A socket's path has at most 103 bytes, and ours adds 51 to the temporary folder's.
_LONGEST_FOLDER = 52
# Set for a relay, which uses the folder and the janitor of the command that started it.
LENT = "GRADGAUGE_LENT_SCRATCH"


@cache
def scratch_folder() -> str:
    """It is removed when this process ends, however it does, and so are the workers."""
    if lent := os.environ.get(LENT):
        return lent
    too_long = os.name == "posix" and len(os.fsencode(tempfile.gettempdir())) > _LONGEST_FOLDER
    folder = tempfile.mkdtemp(prefix="gradgauge-", dir="/tmp" if too_long else None)
    process = janitor.start(folder)
    os.environ[janitor.MARK] = folder
    # After multiprocessing's own clean-up, which has priority -100.
    multiprocessing.util.Finalize(None, process.communicate, exitpriority=-200)
    return folder


@cache
def worker_context() -> Any:
    """Starts the server. Called early, it imports torch while this process does."""
    folder = scratch_folder()
    with suppress(OSError):  # Or torch.compile's cache would go with the temporary folder.
        (compiled := cache_folder() / "torch-compile").mkdir(parents=True, exist_ok=True)
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(compiled))
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    # For the server's socket, and for the folder that importing torch 2.7's compiler makes.
    usual, variable = tempfile.tempdir, os.environ.get("TMPDIR")
    tempfile.tempdir = os.environ["TMPDIR"] = folder
    try:
        multiprocessing.forkserver.ensure_running()
    finally:
        tempfile.tempdir = usual
        del os.environ["TMPDIR"]
        os.environ.update({"TMPDIR": variable} if variable else {})
    return context
