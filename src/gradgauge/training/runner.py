"""The process of a watched script. It is run by its path, and takes its job as JSON.

The watch begins when the script imports torch. Until then nothing else is imported, so that the
script's own environment variables and its back ends load as they always do.
"""

import json
import os
import runpy
import sys
import traceback
from contextlib import ExitStack
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any


class _Stop(BaseException):
    """No Exception, so that the script does not catch it."""


class _WatchOnImport:
    def __init__(self, job: dict[str, Any], stack: ExitStack) -> None:
        self._job, self._stack = job, stack
        self.over, self.variables = False, dict[str, Any]()

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "torch" else None
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_begin(module: Any) -> None:
                load(module)
                self.begin()

            vars(spec.loader)["exec_module"] = load_and_begin
        return spec

    def begin(self) -> None:
        sys.meta_path.remove(self)
        from gradgauge.devices import open_device
        from gradgauge.training.auditor import Auditor
        from gradgauge.training.recording.recorder import Recorder
        from gradgauge.training.settings import Settings

        if name := self._job["device"]:
            self._stack.enter_context(open_device(name).in_use(deterministic=False))
        watcher = Auditor if self._job["watcher"] == Auditor.noun else Recorder
        self._stack.enter_context(watcher(Settings(**self._job["settings"]), self._deliver))

    def _deliver(self, run: Any) -> None:
        from gradgauge.core.files import write_atomically

        write_atomically(Path(self._job["complete" if run.complete else "so_far"]), run.to_json())
        if run.complete and self._job["stop"] and not self.over:
            raise _Stop


def main() -> None:
    job, process = json.loads(sys.argv[1]), os.getpid()
    sys.argv = list(job["command"])
    sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
    stack = ExitStack()
    sys.meta_path.insert(0, hook := _WatchOnImport(job, stack))
    try:
        # A kernel that the script has registered lasts only as long as its variables do.
        hook.variables = runpy.run_path(sys.argv[0], run_name="__main__")
    except _Stop:
        print("gradgauge: --stop has ended the script after the watched steps.", file=sys.stderr)
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != job["command"][0]:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        sys.exit(1)
    finally:
        hook.over = True
        if os.getpid() == process:
            stack.__exit__(*sys.exc_info())


if __name__ == "__main__":
    main()
