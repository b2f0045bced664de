"""Ending a process that the code under test has forked, once it comes back to the harness.

After `os.fork()` in a subject, two processes return from it. The second would run the rest of the
checks, fork again in each of them, answer the worker's parent, or go on with the user's program.
Subjects are called from many places, so no caller looks out for this. Instead the new process gets
a trace function on the innermost frame of the harness, which ends it when that frame resumes. A
child of `multiprocessing` never returns that far, and is not disturbed.
"""

import os
import sys
import traceback
from types import FrameType
from typing import Any

# An audited script's own calls pass through these, and the script may fork as it likes.
_PASSING_THROUGH = ("gradgauge.training", "gradgauge.devices", "gradgauge.core.torch_internals")


def end_returning_forks() -> None:
    """Apply the rule above to every later fork of this process."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_set_trap)


def _set_trap() -> None:
    for frame, _ in traceback.walk_stack(sys._getframe().f_back):
        module = str(frame.f_globals.get("__name__"))
        if module.startswith("gradgauge.") and not module.startswith(_PASSING_THROUGH):
            frame.f_trace, frame.f_trace_opcodes = _end, True
            sys.settrace(lambda *_: None)  # A frame is traced only while its thread is.
            return


def _end(frame: FrameType, event: str, argument: Any) -> None:
    error = argument[1] if event == "exception" else None
    code = error.code if isinstance(error, SystemExit) else error
    os._exit(code if isinstance(code, int) else int(code is not None))
