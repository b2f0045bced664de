"""The site's folder. Only files that an earlier report wrote are ever replaced or removed."""

import contextlib
import re
from pathlib import Path

from gradgauge.core.errors import UsageError

_MANIFEST = ".gradgauge-report"
_OUR_NAMES = re.compile(r"(charts/)?[a-z0-9-]+\.(html|md|svg|csv|js)")


class SiteFolder:
    def __init__(self, path: Path) -> None:
        self.path, self._manifest = path, path / _MANIFEST
        try:
            if path.exists() and not self._manifest.is_file() and any(path.iterdir()):
                raise UsageError(
                    f"will not write into {path}, which holds files and is no earlier report. "
                    "Choose a new or empty --out."
                )
            self._earlier = (
                set(self._manifest.read_text().split()) if self._manifest.is_file() else set()
            )
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot use {path} as the folder: {error}") from None
        self._written: list[str] = []

    def write(self, name: str, text: str) -> None:
        file = self.path / name
        if name not in self._earlier and file.exists():
            raise UsageError(f"will not replace {file}, which no report wrote")
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            with self._manifest.open(
                "a"
            ) as manifest:  # First, so that it survives an interruption.
                manifest.write(f"{name}\n")
            file.write_text(text, encoding="utf-8", errors="replace", newline="")
        except OSError as error:
            raise UsageError(f"cannot write {file}: {error.strerror}") from None
        self._earlier.add(name)
        self._written.append(name)

    def remove_outdated(self) -> None:
        for name in filter(_OUR_NAMES.fullmatch, self._earlier - set(self._written)):
            with contextlib.suppress(OSError):
                (self.path / name).unlink()
        self._manifest.write_text("".join(f"{name}\n" for name in self._written))
