"""Estimates the memory and time of a fit, and rejects one that exceeds the memory limit."""

from dataclasses import dataclass

from whynext.errors import InputError
from whynext.utils.memory import get_memory_limit_gigabytes

# Approximate rates on two cores.
_BASE_GIGABYTES = 0.8
_BASE_SECONDS = 10

_EVENTS_PER_GIGABYTE = 2_500_000
_SESSION_ITEMS_PER_GIGABYTE = 100_000
_TITLES_PER_GIGABYTE = 150_000
_EVENTS_PER_SECOND = 3500

_INTERACTIONS_PER_GIGABYTE = 2_000_000
_PAIRS_PER_GIGABYTE = 700_000
_KG_ITEMS_PER_GIGABYTE = 500_000
_KG_TRAINED_ITEMS_PER_GIGABYTE = 250_000
_PAIRS_PER_SECOND = 4000

# An estimate may be too high, and a fit that would have succeeded must not be rejected.
_MEMORY_LOWER_BOUND_FRACTION = 0.6


@dataclass(frozen=True)
class FitCost:
    """The estimated peak memory and duration of a fit on two cores."""

    gigabytes: float
    seconds: float

    @classmethod
    def estimate_sessions_fit(cls, event_count: int, item_count: int, title_count: int) -> FitCost:
        """Return the cost of a sessions fit, excluding its language models."""
        gigabytes = (
            _BASE_GIGABYTES
            + event_count / _EVENTS_PER_GIGABYTE
            + item_count / _SESSION_ITEMS_PER_GIGABYTE
            + title_count / _TITLES_PER_GIGABYTE
        )
        return cls(gigabytes, _BASE_SECONDS + event_count / _EVENTS_PER_SECOND)

    @classmethod
    def estimate_kg_fit(
        cls, interaction_count: int, pair_count: int, item_count: int, *, trains_model: bool = True
    ) -> FitCost:
        """Return the cost of a prospects or graph fit. `trains_model` affects only the memory."""
        gigabytes = (
            _BASE_GIGABYTES
            + interaction_count / _INTERACTIONS_PER_GIGABYTE
            + pair_count / _PAIRS_PER_GIGABYTE
            + item_count / _KG_ITEMS_PER_GIGABYTE
        )
        if trains_model:
            gigabytes += item_count / _KG_TRAINED_ITEMS_PER_GIGABYTE
        return cls(gigabytes, _BASE_SECONDS + pair_count / _PAIRS_PER_SECOND)

    def check_memory(self, hint: str) -> None:
        """Raise InputError, which suggests `hint`, if the fit clearly exceeds the memory limit."""
        limit_gigabytes = get_memory_limit_gigabytes()
        if _MEMORY_LOWER_BOUND_FRACTION * self.gigabytes > limit_gigabytes:
            raise InputError(
                f"This fit needs about {self.gigabytes:.1f} GB of memory, and may use only {limit_gigabytes:.1f} GB "
                f"here. Use a larger machine, or {hint}."
            )
