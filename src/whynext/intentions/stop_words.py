"""Stop words for detecting vague intentions and concepts."""

import re

import polars as pl

# Function words, light verbs, praise and shopping terms. A phrase that has only these words is vague.
_GENERIC_WORDS = """
a about all an and any are as at be best better by day days different do each every everyday daily for from good great
have her his i in into is it its life lives make more most my new of on one or other others our overall own personal
some something special that the their them themselves these they thing things this to up various variety want wants with
your
achieve add boost bring create enhance enhancement enjoy enjoyment ensure experience explore express feel find fulfil
fulfill get give improve improvement increase keep maintain maintenance match meet promote provide reflect satisfy show
stay take treat try use
amazing appeal appearance beautiful benefit benefits care charm charming classic confidence confident convenience
convenient easy effective effectively elegance elegant essential essentials favorite favourite fresh fun general
happy happiness high ideal lifestyle look looks mood need needs nice perfect personality pleasure pop purpose purposes
quality routine routines satisfaction self sense simple solution solutions sophistication space style stylish touch
unique useful well well-being wellbeing wellness whimsy
affordable bargain bargains browse buy buying cheap cost deal deals discount goods item items money online order price
prices product products purchase purchases save shop shopper shopping stock stuff supplies value
n/a none null unknown
"""
# A catalog word is a stop word if its document frequency exceeds both of these.
_MAX_DOCUMENT_FRACTION = 0.6
_MAX_DOCUMENT_COUNT = 20
_MAX_SAMPLE_SIZE = 2000


def split_words(text: str) -> list[str]:
    """Return the lowercase words of `text` that start with a letter, without possessive suffixes."""
    return re.findall(r"[^\W\d_][\w/-]*", re.sub(r"['\u2019]s\b", "", text.lower()))


def find_stop_words(item_texts: pl.Series) -> set[str]:
    """Return the generic stop words and the words that occur in most of `item_texts`."""
    texts = item_texts.drop_nulls()
    sample = texts.gather_every(len(texts) // _MAX_SAMPLE_SIZE + 1)
    words = pl.Series("word", [word for text in sample for word in set(split_words(text))], pl.String)
    threshold = max(_MAX_DOCUMENT_FRACTION * len(sample), _MAX_DOCUMENT_COUNT)
    frequent_words = words.value_counts().filter(pl.col("count") > threshold)["word"]
    return {*_GENERIC_WORDS.split(), *frequent_words}
