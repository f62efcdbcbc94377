"""Tunes any other loader, through a function that builds it from keyword settings."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from feedrate.records.timing import Settings
from feedrate.records.tuning import OWN_SETTINGS, Tuning
from feedrate.tuning.auto import Field
from feedrate.tuning.request import Request
from feedrate.tuning.search.space import Space, points_of
from feedrate.tuning.subject import Subject


def tune_factory(factory: Callable[..., Iterable[Any]], space: Space, request: Request) -> Tuning:
    subject = Subject(lambda settings: factory(**settings))
    if request.strategy == "grid":
        return request.grid(subject, space, {})
    points = points_of(space)
    return request.race(subject, Field(points, _own_defaults(factory, points)))


def _own_defaults(factory: Callable[..., object], points: list[Settings]) -> dict[str, Settings]:
    """A function's default arguments are the user's own settings, if it has one for each."""
    try:
        parameters = inspect.signature(factory).parameters
        own = {name: parameters[name].default for point in points for name in point}
    except (ValueError, KeyError):
        return {}
    complete = all(value is not inspect.Parameter.empty for value in own.values())
    return {OWN_SETTINGS: own} if complete else {}
