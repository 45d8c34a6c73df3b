"""Wall-clock timing of a function call."""

import time
from collections.abc import Callable
from typing import Any


def time_call(function: Callable[[], Any]) -> tuple[Any, float]:
    """Call `function`, and return its result and the elapsed seconds."""
    start_time = time.perf_counter()
    result = function()
    return result, time.perf_counter() - start_time
