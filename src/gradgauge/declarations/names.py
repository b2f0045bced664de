"""Names that must survive asv, file systems and shells."""

import re
from collections import Counter
from collections.abc import Iterable


def check_name(kind: str, name: str) -> None:
    if not re.fullmatch(r"\w+", name):
        raise ValueError(f"a {kind}'s name takes only letters, digits and underscores: {name!r}")


def check_unique(kind: str, names: Iterable[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"more than one {kind} is named {repeated[0]!r}")
