"""The feature list of the sessions job. The order of `FEATURES` is the input order of a saved reranker."""

from whynext.features.base import POPULARITY_GROUP, Feature
from whynext.intentions.dataset import GROUP_RELATIONS

MODEL_GROUP = "sequence model"
CO_OCCURRENCE_GROUP = "chosen together"
TEXT_GROUP = "similar text"
INTENTION_GROUP = "intentions"
TREND_GROUP = "recent popularity"
REPEAT_GROUP = "repeat"
HISTORY_GROUP = "earlier visits"
ORDER_GROUP = "usual order"

# A channel is a similarity between a target and one of the session's recent items.
_NEIGHBOR_CHANNEL_FEATURES = [
    Feature("next", CO_OCCURRENCE_GROUP, 2),
    Feature("later", CO_OCCURRENCE_GROUP, 3),
    Feature("earlier", CO_OCCURRENCE_GROUP, 1),
    Feature("together", CO_OCCURRENCE_GROUP, 2),
    Feature("words", TEXT_GROUP, 1),
    Feature("same intention", INTENTION_GROUP, 0.3),
    Feature("following intention", INTENTION_GROUP, 0.3),
]
_CHANNEL_FEATURES = [
    *_NEIGHBOR_CHANNEL_FEATURES,
    Feature("text", TEXT_GROUP, 2),
    Feature("learned likeness", MODEL_GROUP),
    Feature("same item", REPEAT_GROUP),
    Feature("same item, in the cart", REPEAT_GROUP),
    Feature("same item, bought", REPEAT_GROUP),
    *(
        Feature(f"{comparison} {node_type}", node_type, 0.3)
        for node_type in GROUP_RELATIONS
        for comparison in ("same", "after")
    ),
]
NEIGHBOR_CHANNELS = tuple(channel.name for channel in _NEIGHBOR_CHANNEL_FEATURES)
"""The channels that are stored in the sparse item neighbor table, in its column order."""
NEIGHBOR_CHANNEL_WEIGHTS = tuple(channel.prior_weight for channel in _NEIGHBOR_CHANNEL_FEATURES)
CHANNELS = [channel.name for channel in _CHANNEL_FEATURES]
"""All channels. `NEIGHBOR_CHANNELS` come first."""
_POOLINGS = ("last", "one before", "recent", "best")
"""How a channel is pooled over the recent items: the last, the second last, the recency-weighted mean, the maximum."""

FEATURES = [
    *(
        Feature(f"{channel.name}, {pooling}", channel.group, channel.prior_weight if pooling == "recent" else 0)
        for pooling in _POOLINGS
        for channel in _CHANNEL_FEATURES
    ),
    # Target features.
    Feature("the sequence model", MODEL_GROUP, 0.7, is_standalone=True),
    Feature("popularity", POPULARITY_GROUP, 0.1, is_standalone=True),
    Feature("often last", POPULARITY_GROUP),
    Feature("often first", POPULARITY_GROUP),
    Feature("often bought", POPULARITY_GROUP),
    Feature("recent popularity", TREND_GROUP, 0.3),
    Feature("times in the session", REPEAT_GROUP, 1),
    Feature("earlier visits", HISTORY_GROUP, 2),
    Feature("text, the whole session", TEXT_GROUP),
    Feature("stage", ORDER_GROUP),
    Feature("stage past the last item", ORDER_GROUP),
    Feature("whether its stage is later", ORDER_GROUP),
    Feature("stage past the recent items", ORDER_GROUP),
    Feature("length of its sessions", POPULARITY_GROUP),
    # Query features.
    Feature("length of the recent items' sessions", None),
    Feature("recent items' popularity", None),
    Feature("session length", None),
    Feature("number of earlier visits", None),
    Feature("the model's confidence", None),
    Feature("last item's popularity", None),
    Feature("last event's kind", None),
]
