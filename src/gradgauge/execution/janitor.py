"""A small process that cleans up after a command, even after one that was killed.

It waits for its standard input to close. Then it ends every process that carries the command's
mark, and removes the command's temporary folder.
"""

import os
import shutil
import sys
from contextlib import suppress

MARK = "GRADGAUGE_SCRATCH"


def _clean_up(folder: str) -> None:
    import psutil  # Not for those who only import `MARK`.

    spared = {os.getpid(), os.getppid()}
    sys.stdin.read()
    while marked := [
        process
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get(MARK) == folder and process.pid not in spared
    ]:
        for process in marked:
            with suppress(psutil.Error):
                process.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _clean_up(sys.argv[1])
