"""Maps the event names of e-commerce platforms and analytics tools to event types."""

import re

import polars as pl

from whynext.io.parsing.values import map_unique_values
from whynext.io.schema import normalize_header

REVERSAL = "undone"
_MAX_NAME_LENGTH = 100
_OPTIONAL_OBJECT = "(products?|items?|content|상품)?"
_VIEW_PATTERNS = (
    rf"(details?|page|pdp|quick){{0,2}}(view(ed|s)?|click(ed|s)?|select(ed)?){_OPTIONAL_OBJECT}(details?|page){{0,2}}",
    "details?|pdp|i?pv|browse|(상세)?(조회|보기|클릭)",
)
_CART_PATTERNS = (
    rf"(add(ed)?{_OPTIONAL_OBJECT}(to)?)?(shopping)?(carts?|basket|bag)(add(ed)?)?|add(ed)?|atc",
    "(begin|initiate|started)checkout|checkoutstarted|(장바구니|카트)(담기|추가)?",
)
_PURCHASE_PATTERNS = (
    "(ecommerce|placed?|completed?)?(purchase[ds]?|order(ed|s)?|transactions?)(completed?|placed)?",
    "buy|bought|sales?|sold|paid|conversion|checkoutcompleted?|completepayment|(구매|주문|결제)(완료)?",
)
_REVERSAL_PATTERNS = (".*(refund|cancel|remove|반품|환불|취소|삭제).*", "(order|sales)?return(ed|s)?")
# The patterns are tried in this order, on names without case, spaces or punctuation (see `normalize_header`).
_PATTERN_BY_EVENT_TYPE = {
    event_type: re.compile(f"{_OPTIONAL_OBJECT}({'|'.join(patterns)}){_OPTIONAL_OBJECT}")
    for event_type, patterns in (
        (REVERSAL, _REVERSAL_PATTERNS),
        ("view", _VIEW_PATTERNS),
        ("cart", _CART_PATTERNS),
        ("purchase", _PURCHASE_PATTERNS),
    )
}


def parse_event_types(event_names: pl.Series) -> pl.Series:
    """Return "view", "cart", "purchase" or `REVERSAL` for each of `event_names`, or null if it is not recognized."""
    return map_unique_values(
        event_names, lambda names: pl.Series([_match_event_type(name) for name in names], dtype=pl.String)
    )


def _match_event_type(event_name: str) -> str | None:
    key = normalize_header(event_name[:_MAX_NAME_LENGTH])
    return next((event_type for event_type, pattern in _PATTERN_BY_EVENT_TYPE.items() if pattern.fullmatch(key)), None)
