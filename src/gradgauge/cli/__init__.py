"""The command line.

It exits 0 if all is well, 1 if the code under test is wrong or has regressed, 2 if it could not
tell, and 130 if it was interrupted.
"""

import signal
import sys

from gradgauge.cli.commands import app
from gradgauge.core.errors import command_failure

__all__ = ["app", "main"]


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="replace")
    # CI cancels a job with SIGTERM, which should keep what Ctrl-C keeps.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="gradgauge")
    except Exception as error:
        from gradgauge.cli.output import warn

        warn(f"gradgauge: {command_failure(error)}")
        sys.exit(2)
    finally:
        signal.signal(signal.SIGTERM, previous)
