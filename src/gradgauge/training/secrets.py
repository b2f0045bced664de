"""Keeping the script's arguments and environment values out of the calls that an audit saves."""

import os
import sys
from typing import Any

from gradgauge.core.torch_internals import map_leaves

_SHORTEST = 6  # A shorter value is far more often a setting, such as "mean", than a secret.


def without_secrets(tree: Any) -> Any:
    """Return the pytree with "" for each string that holds an argument or an environment value."""
    given = [*sys.argv[1:], *(each.partition("=")[2] for each in sys.argv), *os.environ.values()]
    secrets = [each for each in given if len(each) >= _SHORTEST]
    return map_leaves(
        lambda x: "" if isinstance(x, str) and any(s in x for s in secrets) else x, tree
    )
