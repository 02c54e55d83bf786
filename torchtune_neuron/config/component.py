"""Code that a config names by dotted path. Only this module imports such code, and checks that it fits its key."""

import builtins
import copy
import inspect
import pkgutil
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from torchtune_neuron.config.origins import Origin, module_name, origin_of, origin_of_file, origin_of_package, unwrapped
from torchtune_neuron.config.read_only import Lockable
from torchtune_neuron.config.roles import USERS_DATASET, role_of
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.errors import UserError, suggest

COMPONENT_KEY = "_component_"
_unchecked: ContextVar[list[str] | None] = ContextVar("unchecked", default=None)


@contextmanager
def without_foreign_code() -> Iterator[list[str]]:
    """Within this context, components are imported only from torch and this package. Yields the paths not imported."""
    paths: list[str] = []
    token = _unchecked.set(paths)
    try:
        yield paths
    finally:
        _unchecked.reset(token)


def check_name(path: str, key: str) -> Origin | None:
    """Checks a path without importing it. Returns the origin of its package, or None if there is no such package."""
    parts = re.split("[.:]", path)
    # Names such as __main__ are refused, since importing a package's __main__ runs its command.
    if not all(part.isidentifier() for part in parts) or any(part.startswith("__") for part in parts[1:]):
        raise UserError(f"{key}: cannot use '{path}'. Give a dotted path, such as my_module.MyClass.")
    origin = origin_of_package(parts[0])
    if origin is None and hasattr(builtins, parts[0]):
        origin = Origin.STANDARD_LIBRARY
    if origin is Origin.STANDARD_LIBRARY or (origin is Origin.BUILT_IN and not role_of(key).is_home(".".join(parts))):
        _refuse(path, key, origin)
    return origin


def import_announced(path: str, key: str) -> Any:
    """Imports what a config names, and refuses it unless it fits the key. Warns if it is not torch's code or ours."""
    if check_name(path, key) in (Origin.INSTALLED, Origin.USER):
        log.warning(
            f"{key} runs {path}, which is code from outside torch and this package. Use only a config that you trust."
        )
    with _explaining(path, key):
        return checked(_resolved(path), path, key)


def checked(code: Any, path: str, key: str) -> Any:
    """Returns `code`, the object at `path`, if it fits the role of the key. Otherwise refuses it."""
    origin, role = origin_of(code), role_of(key)
    full_name = f"{module_name(code)}.{getattr(unwrapped(code), '__name__', '')}"
    is_barred = origin is Origin.STANDARD_LIBRARY or (origin is Origin.BUILT_IN and not role.is_home(full_name))
    if is_barred or not callable(code) or not role.fits(code, origin):
        _refuse(path, key, origin)
    return code


def check_file(file: Path, path: str, key: str) -> None:
    """Refuses a Python file of the standard library, of torch or of this package, before it is run."""
    if (origin := origin_of_file(file)) in (Origin.STANDARD_LIBRARY, Origin.BUILT_IN):
        _refuse(path, key, origin)


def check_later_import(path: str, key: str) -> None:
    """Checks a path that is imported only when the run needs it."""
    if check_name(path, key) is Origin.BUILT_IN:
        import_announced(path, key)
    elif (unchecked := _unchecked.get()) is not None:
        unchecked.append(path)


@dataclass
class Component(Lockable):
    """A `_component_` section: the dotted path of a callable, with its arguments."""

    path: str
    arguments: dict[str, Any]

    def __str__(self) -> str:
        return self.path

    def resolve(self) -> Callable[..., Any]:
        return pkgutil.resolve_name(self.path)

    def __call__(self, *args: Any, **defaults: Any) -> Any:
        return self.resolve()(*args, **(defaults | copy.deepcopy(self.arguments)))

    def check(self, key: str) -> None:
        """Refuses a path that does not import or does not fit the key, and arguments that the callable lacks."""
        origin, unchecked = check_name(self.path, key), _unchecked.get()
        if origin is None:
            raise UserError(f"{key}: cannot use '{self.path}': there is no module {re.split('[.:]', self.path)[0]}.")
        if unchecked is not None and origin is not Origin.BUILT_IN:
            unchecked.append(self.path)
            return
        found = import_announced(self.path, key)
        with _explaining(self.path, key):
            parameters = {} if inspect.isbuiltin(found) else inspect.signature(found).parameters
        if f"{module_name(found)}.{getattr(found, '__name__', '')}" == USERS_DATASET:
            check_later_import(str(self.arguments.get("builder")), f"{key}.builder")
        if inspect.isbuiltin(found) or any(
            parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()
        ):
            return
        for name in self.arguments:
            if name not in parameters and (key, name) != ("optimizer", "groups"):
                remedy = suggest(str(name), parameters) if parameters else "It takes none."
                raise UserError(f"Unknown key '{key}.{name}': {self.path} has no such argument. {remedy}")


@contextmanager
def _explaining(path: str, key: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        stop = "" if str(error).endswith((".", "?")) else "."
        raise UserError(f"{key}: cannot use '{path}': {error}{stop}") from None


def _resolved(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except AttributeError as error:
        names = [name for name in dir(error.obj) if not name.startswith("_")]
        if not (error.name and names and error.name in re.split("[.:]", path)):
            raise
        raise AttributeError(f"{error}. {suggest(error.name, names)}") from None


def _refuse(path: str, key: str, origin: Origin) -> NoReturn:
    is_standard = origin is Origin.STANDARD_LIBRARY
    why = ", which is from Python's standard library" if is_standard else ""
    raise UserError(f"{key}: cannot use '{path}'{why}. It must be {role_of(key).wanted}.")
