"""Hides the output of `transformers` while a model loads, and then restores the caller's settings."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from whynext.utils.global_settings import suppress_library_logging


@contextmanager
def suppress_transformers_output() -> Iterator[None]:
    """Hide its progress bars and its warnings, such as the harmless one that flan-t5's output layer is not tied."""
    from transformers.utils.logging import set_tqdm_hook

    with suppress_library_logging("transformers"):
        original_hook = set_tqdm_hook(_create_hidden_bar)
        try:
            yield
        finally:
            set_tqdm_hook(original_hook)


def _create_hidden_bar(factory: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return factory(*args, **(kwargs | {"disable": True}))
