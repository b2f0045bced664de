"""The program of `processes.Janitor`, which cleans up even after a command that was killed.

It waits for its standard input to close. Then it ends every process that carries the command's
mark, with all of its descendants, and removes the command's temporary folder. On that input the
command may send the id of a process that must end too, or `SPARE` so that none is ended.
"""

import os
import shutil
import sys
from contextlib import suppress

MARK, SPARE = "GRADGAUGE_SCRATCH", "spare"


def _end_processes(folder: str) -> None:
    import psutil  # Not for those who only import `MARK`.

    spared, family = {os.getpid(), os.getppid()}, []
    for line in sys.stdin:
        if line.strip() == SPARE:
            return
        with suppress(psutil.Error):  # It notes the start time, so a reused id is safe.
            family.append(psutil.Process(int(line)))
    while family := family + [
        process
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get(MARK) == folder and process.pid not in spared
    ]:
        for process in family:
            with suppress(psutil.Error):  # A child that has an environment of its own has no mark.
                process.suspend()
                family += [child for child in process.children() if child.pid not in spared]
            with suppress(psutil.Error):
                process.kill()
        family = []


if __name__ == "__main__":
    _end_processes(sys.argv[1])
    shutil.rmtree(sys.argv[1], ignore_errors=True)
