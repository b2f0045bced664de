"""Keeping a released field name alive after a plainer one has replaced it."""

from collections.abc import Callable
from functools import wraps
from operator import attrgetter
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)


def formerly(**new_names: str) -> Callable[[Class], Class]:
    """Lets a dataclass take each old name as a keyword, and have it as an attribute."""

    def decorate(cls: Any) -> Any:
        initialize = cls.__init__

        @wraps(initialize)
        def translating(self: object, *args: Any, **kwargs: Any) -> None:
            # The old name wins, since `dataclasses.replace` passes every new name beside it.
            renamed = {new: kwargs.pop(old) for old, new in new_names.items() if old in kwargs}
            initialize(self, *args, **kwargs | renamed)

        cls.__init__ = translating
        for old, new in new_names.items():
            setattr(cls, old, property(attrgetter(new), doc=f"The earlier name of `{new}`."))
        return cls

    return decorate
