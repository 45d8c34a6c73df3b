"""Decorators for the public API: each call checks for an unsafe fork, and each generator runs in its own context."""

import inspect
from collections.abc import Callable, Generator, Iterator
from contextvars import copy_context
from functools import wraps
from typing import Any, cast

from whynext.utils.fork import check_fork_safety, record_polars_started

_EXHAUSTED = object()


def entry_point[Function: Callable[..., Any]](function: Function) -> Function:
    """Make a public function raise `InputError` in a forked process in which it would hang."""

    @wraps(function)
    def call_function(*args: Any, **kwargs: Any) -> Any:
        check_fork_safety()
        result = function(*args, **kwargs)
        record_polars_started()
        return result

    @wraps(function)
    def iterate_function(*args: Any, **kwargs: Any) -> Iterator[Any]:
        yield from _iterate_in_own_context(function(*args, **kwargs))

    return cast(Function, iterate_function if inspect.isgeneratorfunction(function) else call_function)


def entry_point_methods[Class: type](cls: Class) -> Class:
    """Apply `entry_point` to each method that `cls` defines without a leading underscore."""
    for name, member in list(vars(cls).items()):
        if inspect.isfunction(member) and not name.startswith("_"):
            setattr(cls, name, entry_point(member))
    return cls


def _iterate_in_own_context[Item](generator: Generator[Item]) -> Iterator[Item]:
    """A suspended generator would otherwise leave its context variables, such as a Dask client, set for its caller."""
    context = copy_context()
    try:
        while True:
            check_fork_safety()
            item = context.run(next, generator, _EXHAUSTED)
            if item is _EXHAUSTED:
                return
            yield cast(Item, item)
    finally:
        context.run(generator.close)
