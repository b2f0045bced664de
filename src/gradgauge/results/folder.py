"""A report's folder. Only one command writes to it at a time, and no other file in it is lost."""

import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from gradgauge.core.errors import UsageError
from gradgauge.core.files import decoding, read_json, write_atomically
from gradgauge.results import store
from gradgauge.results.records import Result
from gradgauge.results.watching import present_digest

TABLE_NAME, PAGE_NAME, KNOWN_NAME = "results.csv", "index.html", "known_failures.toml"
SWEEP_NAME = "sweep.svg"
RUN_FILES = (store.FILE_NAME, TABLE_NAME, PAGE_NAME, KNOWN_NAME, SWEEP_NAME)
# Saving costs time in proportion to all results so far, so it gets at most this share.
_SHARE_FOR_SAVING = 0.02
_SAME_TO_RESUME = ("commit", "machine", "processor", "versions", "accelerators")


@contextmanager
def claimed(
    folder: Path, names: Sequence[str], kind: str, version: int, patience: float = 0
) -> Iterator[None]:
    """Lock a folder, after making sure that writing `names` would replace only an earlier report.

    The first of the names is the report's JSON file. It waits so many seconds for another command.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make the folder {folder}: {error.strerror}") from None
    lock = filelock.FileLock(folder / ".gradgauge.lock", timeout=patience)
    try:
        tempfile.TemporaryFile(dir=folder).close()
        lock.acquire()
    except filelock.Timeout:
        raise UsageError(
            f"another gradgauge command is writing to {folder}. Wait, or choose another --out."
        ) from None
    except OSError as error:
        raise UsageError(f"cannot write to the folder {folder}: {error.strerror}") from None
    try:
        _require_ours(folder, names, kind, version)
        yield
    finally:
        with suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()


def _require_ours(folder: Path, names: Sequence[str], kind: str, version: int) -> None:
    for name in [name for name in names if (folder / name).exists()][:1]:
        try:
            with decoding(folder / names[0], read_json(folder / names[0]), kind, version):
                pass
        except UsageError as error:
            raise UsageError(
                f"will not replace {folder / name}: {error}. Choose another --out."
            ) from None


class RunFolder:
    """Saves a run as it goes. An earlier, complete report is kept until this one is complete."""

    def __init__(self, out: Path, run: store.Run, *, resume: bool = False) -> None:
        self._out, self.run, self._next_save = out, run, 0.0
        file = out / store.FILE_NAME
        self._unfinished = out / store.PARTIAL if file.exists() and _is_complete(file) else out
        _require_ours(self._unfinished, RUN_FILES, store.FORMAT, store.FORMAT_VERSION)
        for folder in (self._unfinished, out) if resume else ():
            if (folder / store.FILE_NAME).exists():
                self._resume(store.read_run(folder / store.FILE_NAME), folder)
                break
        self._texts = {result.key: store.case_json(result) for result in self.run.results}
        self._saved = len(self._texts)

    @property
    def path(self) -> Path:
        return self._out if self.run.complete else self._unfinished

    def add(self, results: list[Result], files: Mapping[str, str]) -> None:
        """Take a worker's results, and the files that it has imported with any known digests."""
        self.run.files = dict(files) | self.run.files
        self.run.results += results
        self._texts |= {result.key: store.case_json(result) for result in results}
        self._complete_the_digests()  # That is slow, and Ctrl-C during it must not lose results.
        if len(self._texts) > self._saved and (start := time.monotonic()) >= self._next_save:
            self.save()
            self._next_save = start + (time.monotonic() - start) / _SHARE_FOR_SAVING

    def save_anew(self) -> None:
        """Save results that have changed since they were added."""
        self._texts = {result.key: store.case_json(result) for result in self.run.results}
        self.save()

    def save(self) -> None:
        self._complete_the_digests()
        texts = (self._texts[result.key] for result in self.run.results)
        write_atomically(self.path / store.FILE_NAME, self.run.to_json(texts))
        self._saved = len(self._texts)
        for name in RUN_FILES[1:]:  # They show an earlier run.
            (self.path / name).unlink(missing_ok=True)
        if self.path != self._unfinished:
            for name in RUN_FILES:
                (self._unfinished / name).unlink(missing_ok=True)
            with suppress(OSError):
                self._unfinished.rmdir()

    def _complete_the_digests(self) -> None:
        for name in [name for name, digest in self.run.files.items() if not digest]:
            self.run.files[name] = present_digest(name, self._out)

    def _resume(self, earlier: store.Run, folder: Path) -> None:
        run = self.run
        now = {"the options": (run.command, run.plan) == (earlier.command, earlier.plan)}
        now |= {k: run.environment.get(k) == earlier.environment.get(k) for k in _SAME_TO_RESUME}
        now |= {
            name: present_digest(name, self._out) == then for name, then in earlier.files.items()
        }
        if not (changed := [name for name, same in now.items() if not same]):
            run.environment, run.shards = earlier.environment, earlier.shards
            run.results, run.files = _worth_keeping(earlier.results), earlier.files
        elif not earlier.complete:
            raise UsageError(
                f"cannot resume the run in {folder}, since this has changed: {', '.join(changed)}. "
                "Leave out --resume to start again."
            )


def _worth_keeping(results: list[Result]) -> list[Result]:
    """Return the results that a resumed run may keep.

    Code that did not import or that crashed was never watched, so its cases are tried again.
    """
    again = {(r.setting, r.seed) for r in results if r.role == "subject" and not r.measurable}
    return [result for result in results if (result.setting, result.seed) not in again]


def _is_complete(file: Path) -> bool:
    return bool(read_json(file).get("complete"))
