"""A model's settings as read-only attributes, and the mark on the methods that `reconfigure` waits for."""

from collections.abc import Callable
from functools import wraps
from typing import Any, Generic, NoReturn, TypeVar, cast, overload

from pyfmrt.passes.reconfiguration import CHANGEABLE
from pyfmrt.scorer import engine_of

_Value = TypeVar("_Value")
_Method = TypeVar("_Method", bound=Callable[..., Any])


def gated(method: _Method) -> _Method:
    """For a method that changes the model: it and `reconfigure` wait for each other."""

    @wraps(method)
    def call(model: Any, /, *arguments: Any, **options: Any) -> Any:
        with model._gate.shared():
            return method(model, *arguments, **options)

    return cast(_Method, call)


class Setting(Generic[_Value]):
    """A model's read-only attribute, for the setting of its name."""

    def __init__(self, doc: str) -> None:
        self.__doc__ = doc

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    @overload
    def __get__(self, model: None, owner: type | None = None) -> "Setting[_Value]": ...
    @overload
    def __get__(self, model: object, owner: type | None = None) -> _Value: ...
    def __get__(self, model: Any, owner: type | None = None) -> Any:
        return self if model is None else getattr(engine_of(model).settings, self._name)

    def __set__(self, model: object, value: object) -> NoReturn:
        refuse_assignment(self._name)


def refuse_assignment(name: str) -> NoReturn:
    if name in CHANGEABLE:
        raise AttributeError(f"{name} is read-only: change it with model.reconfigure({name}=...)")
    raise AttributeError(f"{name} is fixed for a model's life: reconfigure changes only {', '.join(CHANGEABLE)}")
