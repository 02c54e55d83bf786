"""Read-only copies of configs. Copying one with `copy` or `pickle` gives a config that can be changed again."""

import copy
import dataclasses
from typing import Any, NoReturn, TypeVar

Value = TypeVar("Value")


def _refuse(self: object, *arguments: Any, **named: Any) -> NoReturn:
    raise dataclasses.FrozenInstanceError(f"This {type(self).__name__} is read-only. Change a copy.deepcopy of it.")


class Lockable:
    """An ordinary object until `lock` is called. From then on, its attributes cannot be set."""

    __slots__ = ("_is_locked",)  # a slot, so that `vars` does not show it

    def lock(self) -> None:
        object.__setattr__(self, "_is_locked", True)

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(self, "_is_locked"):
            _refuse(self)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if hasattr(self, "_is_locked"):
            _refuse(self)
        super().__delattr__(name)

    def __getstate__(self) -> Any:
        state = super().__getstate__()
        if isinstance(state, tuple):  # the attributes, and the slots
            return state[0], {name: value for name, value in state[1].items() if name != "_is_locked"}
        return state


class ReadOnlyList(list[Any]):
    append = extend = insert = remove = pop = clear = sort = reverse = _refuse
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class ReadOnlyDict(dict[Any, Any]):
    update = setdefault = pop = popitem = clear = __setitem__ = __delitem__ = __ior__ = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def read_only(value: Value) -> Value:
    """Returns an equal copy of nested dataclasses, lists and dicts that is read-only at every depth.

    A dataclass that is neither `Lockable` nor frozen, such as a user's own section, is copied but stays writable.
    """
    result: Any = value
    if isinstance(value, list):
        result = ReadOnlyList(map(read_only, value))
    elif type(value) in (dict, ReadOnlyDict):
        result = ReadOnlyDict({key: read_only(item) for key, item in result.items()})
    elif type(value) is tuple:
        result = tuple(map(read_only, result))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        result = copy.copy(value)
        for field in dataclasses.fields(value):
            if hasattr(value, field.name):
                object.__setattr__(result, field.name, read_only(getattr(value, field.name)))
        if isinstance(result, Lockable):
            result.lock()
    return result
