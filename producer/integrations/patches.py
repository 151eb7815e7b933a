"""Wrappers around single objects' methods, for what a framework's hooks don't tell."""

from collections.abc import Callable
from typing import Any


class Patches:
    """The methods that an integration has wrapped, so that it can put them all back."""

    def __init__(self) -> None:
        self._wrappers: list[_Wrapper] = []

    def wrap(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        """`around` is called in the method's place, with the method as its first argument."""
        self._wrappers.append(_Wrapper(owner, name, around))

    def after(self, owner: object, name: str, listener: Callable[..., None]) -> None:
        """`listener` is called after the method, with the same arguments."""

        def around(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            outcome = method(*args, **kwargs)
            listener(*args, **kwargs)
            return outcome

        self.wrap(owner, name, around)

    def undo(self) -> None:
        while self._wrappers:
            self._wrappers.pop().remove()


class _Wrapper:
    """An attribute of one object, which hides its class's method."""

    def __init__(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        self._owner, self._name = owner, name
        self._around: Callable[..., Any] | None = around
        self._method = getattr(owner, name)
        self._was_attribute = name in vars(owner)
        setattr(owner, name, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._around is None:
            return self._method(*args, **kwargs)
        return self._around(self._method, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the owner, such as a DataLoader's child gets, has the plain method."""
        return _itself, (self._method,)

    def remove(self) -> None:
        self._around = None
        if vars(self._owner).get(self._name) is not self:
            return  # Someone has wrapped this in turn, so it stays, and passes calls on.
        if self._was_attribute:
            setattr(self._owner, self._name, self._method)
        else:
            delattr(self._owner, self._name)


def _itself(value: Any) -> Any:
    return value
