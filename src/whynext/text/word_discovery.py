"""Unsupervised discovery of words that MeCab's dictionary lacks, by cohesion and branching entropy.

This implements section 5.1.3 of the B2B paper, with the item names as the corpus.
"""

from collections import Counter

import numpy as np
import polars as pl

from whynext.data.sequences import Sequences
from whynext.data.vocabulary import Vocabulary
from whynext.text.keywords import COMPOUND, NEW_WORD, USER_WORD, Morpheme, extract_words_by_row, tag_morphemes
from whynext.text.tokenizer import STOP_WORDS, TokenizedNames, normalize_words
from whynext.utils.arrow import split_into_lists

REVIEW_COLUMNS = {
    "word": pl.String,
    "kind": pl.String,
    "names": pl.Int64,
    "cohesion": pl.Float64,
    "entropy": pl.Float64,
    "tfidf": pl.Float64,
    "example": pl.String,
    "keep": pl.Boolean,
    "reviewed": pl.Boolean,
}
_MAX_SYLLABLE_COUNT = 16
_MAX_PHRASE_LENGTH = 3
# Just below log 2, the entropy of a prefix with two different successors.
_MIN_ENTROPY = 0.6
_MIN_KOREAN_SCORE = 0.1
_MIN_PHRASE_SCORE = 0.3
# Keeps words whose TF-IDF values all equal the mean, such as the only word of its type.
_TFIDF_TOLERANCE = 1e-9
# Two syllables before a noun are more often the start of a longer name than a word.
_MIN_SYLLABLES_BEFORE_NOUN = 3
_WORD_SCORE = pl.col("cohesion") * pl.col("entropy")
# MeCab tags the end of many out-of-vocabulary names as a particle or an ending, so the text is checked too.
_PARTICLES = ("을", "를", "의", "에", "에서", "으로", "와", "과", "은", "는", "용", "별", "등", "및", "외")
_VERB_ENDINGS = ("한", "된", "는", "른", "할", "될", "운", "여", "니다")
_VERB_ENDING_TAGS = ("ETM", "EC", "EF")
_AFFIX_TAGS = ("XSN", "XPN", "XR")


def discover_words(names: TokenizedNames, groups: pl.Series, reviews: pl.DataFrame | None = None) -> pl.DataFrame:
    """Return the discovered words with the REVIEW_COLUMNS, by descending score.

    Args:
        names: The item names.
        groups: The TF-IDF document of each of `names.rows`.
        reviews: A user's `word` and `keep`. They override the default, and each reviewed word is in the result.
    """
    candidates = pl.concat([_find_korean_words(names.get_tokens(korean=True)), _find_phrases(names)])
    words = candidates.join(_normalize_reviews(reviews), on="word", how="full", coalesce=True)
    words = words.with_columns(pl.col("kind").fill_null(USER_WORD))

    # A compound suppresses none of the nouns inside it, so a reviewed MeCab noun gets its full count.
    dictionary = dict.fromkeys(words["word"], COMPOUND)
    occurrences = extract_words_by_row(names, dictionary).join(words, on="word", how="semi").unique()
    occurrences = occurrences.with_columns(example=names.vocabulary.ids.gather(occurrences["row"]))
    shortest_first = occurrences.sort(pl.col("example").str.len_chars(), "example")
    usage = shortest_first.group_by("word").agg(pl.col("example").first(), names=pl.len())
    name_groups = pl.DataFrame({"row": names.rows.astype(np.int32), "group": groups})
    name_groups = name_groups.filter(pl.col("row") >= 0).drop_nulls()
    words = words.join(usage, on="word", how="left")
    words = words.join(_compute_tfidf(occurrences, name_groups), on="word", how="left")

    tfidf = pl.col("tfidf")
    words = words.with_columns(pl.col("names", "tfidf").fill_null(0)).sort("word")
    is_above_mean = tfidf > tfidf.mean().over("kind") - _TFIDF_TOLERANCE
    words = words.with_columns(keep=pl.coalesce("review", is_above_mean), reviewed=pl.col("review").is_not_null())
    words = words.sort(_WORD_SCORE, "names", "word", descending=[True, True, False], nulls_last=True)
    return words.select(pl.col(column).cast(dtype) for column, dtype in REVIEW_COLUMNS.items())


def score_prefixes(
    rows: np.ndarray,
    sequences: Sequences,
    token_strings: pl.Series,
    max_length: int,
    separator: str,
    min_score: float = 0,
) -> pl.DataFrame:
    """Return `word`, `cohesion` (equation 9) and `entropy` (equation 10) of each branching prefix of `sequences`.

    Args:
        rows: Shape (sequences,): the name that each sequence is from. A name counts once for each prefix.
        sequences: Sequences of tokens (syllables or words), as indices into `token_strings`.
        token_strings: The text of each token id.
        max_length: The maximum token count of a prefix. The minimum is 2.
        separator: Joins the tokens of a prefix.
        min_score: The minimum product of cohesion and entropy.
    """
    token_ids = pl.Series(sequences.items)
    prefixes = pl.DataFrame(
        {"row": rows, "start": sequences.starts, "end": sequences.ends, "first": token_ids[sequences.starts]}
    )
    first_token_counts = prefixes.select("row", "first").unique().group_by("first").len("first_count")
    prefixes = prefixes.with_columns(prefix_hash=pl.col("first").hash())
    start = pl.col("start")
    prefix_hash = pl.col("prefix_hash")
    scores_by_length = []
    for length in range(2, max_length + 1):
        prefixes = prefixes.filter(pl.col("end") - start >= length)
        prefixes = prefixes.with_columns(
            (prefix_hash ^ token_ids[prefixes["start"] + length - 1].cast(pl.UInt64)).hash()
        )
        # Most prefixes occur once. They cannot branch, and neither can their extensions.
        prefixes = prefixes.filter(prefix_hash.is_duplicated())
        next_token = pl.when(start + length < pl.col("end")).then(
            token_ids[(prefixes["start"] + length).clip(0, len(token_ids) - 1)]
        )
        transitions = prefixes.with_columns(next=next_token).unique(["row", "prefix_hash", "next"])
        counts = transitions.group_by("prefix_hash").agg(pl.first("first", "start"), count=pl.col("row").n_unique())
        # The product of conditional probabilities telescopes to the prefix's count over its first token's count.
        cohesion = (pl.col("count") / pl.col("first_count")) ** (1 / (length - 1))
        scores = counts.join(first_token_counts, on="first").with_columns(cohesion=cohesion)
        scores = scores.join(_compute_branching_entropy(transitions), on="prefix_hash")
        scores = scores.filter(pl.col("entropy") >= _MIN_ENTROPY, min_score <= _WORD_SCORE)
        positions = scores["start"].to_numpy()[:, None] + np.arange(length)
        tokens = token_strings.gather(sequences.items[positions].ravel())
        words = split_into_lists(tokens, np.full(len(scores), length)).list.join(separator)
        scores_by_length.append(scores.select(words.alias("word"), "cohesion", "entropy"))
        if prefixes.is_empty():
            break
    return pl.concat(scores_by_length)


def _compute_branching_entropy(transitions: pl.DataFrame) -> pl.DataFrame:
    """Return the `entropy` of `next` for each `prefix_hash`: log(N) - sum(n * log(n)) / N.

    Any token may follow the end of a sequence, so each null `next` counts as a distinct successor.
    """
    count = pl.col("len")
    n_log_n = pl.when(pl.col("next").is_null()).then(0.0).otherwise(count * count.log())
    successors = transitions.group_by("prefix_hash", "next").len().with_columns(n_log_n=n_log_n)
    # Sorting makes the floating-point sum deterministic.
    sums = successors.group_by("prefix_hash").agg(count.sum(), pl.col("n_log_n").sort().sum())
    return sums.select("prefix_hash", entropy=(count.log() - pl.col("n_log_n") / count).clip(0))


def _find_korean_words(chunks: pl.DataFrame) -> pl.DataFrame:
    """Return `word`, `cohesion`, `entropy` and `kind` for the words in `chunks`, which has `row` and `word`."""
    syllables = chunks["word"].str.extract_all(".").explode().drop_nulls()
    vocabulary = Vocabulary.from_columns(syllables)
    lengths = chunks["word"].str.len_chars().to_numpy()
    ends = np.cumsum(lengths, dtype=int)
    sequences = Sequences(vocabulary.encode(syllables), ends - lengths, ends)
    scores = score_prefixes(
        chunks["row"].to_numpy(), sequences, vocabulary.ids, _MAX_SYLLABLE_COUNT, "", _MIN_KOREAN_SCORE
    )
    complete_words = _select_complete_words(set(scores["word"]), chunks["word"].value_counts())
    word_types = [_classify_word(tag_morphemes(word)) if word in complete_words else None for word in scores["word"]]
    return scores.with_columns(kind=pl.Series(word_types, dtype=pl.String)).drop_nulls("kind")


def _select_complete_words(prefixes: set[str], chunk_counts: pl.DataFrame) -> set[str]:
    """Return the `prefixes` that end at a word boundary in at least half of their occurrences.

    Entropy alone is not sufficient: it also peaks inside a word, where two words with a common prefix diverge.
    """
    votes: Counter[str] = Counter()
    for chunk, count in chunk_counts.iter_rows():
        boundaries = {morpheme.start for morpheme in tag_morphemes(chunk) if _starts_at_word_boundary(morpheme, chunk)}
        boundaries.add(len(chunk))
        for end in range(2, len(chunk) + 1):
            if chunk[:end] in prefixes:
                votes[chunk[:end]] += count if end in boundaries else -count
    return {prefix for prefix, net_votes in votes.items() if net_votes >= 0}


def _starts_at_word_boundary(morpheme: Morpheme, chunk: str) -> bool:
    if morpheme.end == len(chunk) and morpheme.text in _PARTICLES:
        return True
    return morpheme.is_dictionary_noun and morpheme.start >= _MIN_SYLLABLES_BEFORE_NOUN


def _classify_word(morphemes: tuple[Morpheme, ...]) -> str | None:
    """Return the word type as in the paper's table 3: COMPOUND if it consists of MeCab's nouns, else NEW_WORD.

    Return None for a word in MeCab's dictionary, an inflected form, or a word that starts or ends with a stop word.
    """
    first = morphemes[0]
    last = morphemes[-1]
    if len(morphemes) == 1:
        return None if first.in_vocabulary else NEW_WORD
    is_inflected = last.text in _PARTICLES and not last.is_noun
    is_verb = last.tag.endswith(_VERB_ENDING_TAGS) and last.text.endswith(_VERB_ENDINGS)
    if is_inflected or is_verb or first.text in STOP_WORDS or last.text in STOP_WORDS:
        return None
    # MeCab segments foreign names into person names and single syllables. A real affix is one syllable too.
    nouns = [morpheme for morpheme in morphemes if morpheme.is_dictionary_noun]
    non_nouns = [morpheme for morpheme in morphemes if morpheme not in nouns]
    is_affixed = len(non_nouns) == 1 and (non_nouns[0].tag in _AFFIX_TAGS or len(nouns) > 1)
    has_person_name = any(morpheme.is_person for morpheme in morphemes)
    return COMPOUND if (not non_nouns or is_affixed) and not has_person_name else NEW_WORD


def _find_phrases(names: TokenizedNames) -> pl.DataFrame:
    """Return `word`, `cohesion`, `entropy` and `kind` for the multi-word phrases of scripts other than Hangul.

    A phrase can start at any token of a run, so it must also branch to the left. Otherwise "walker blue" would qualify.
    """

    def score_phrases(tokens: pl.DataFrame, can_start: pl.Expr, min_score: float) -> pl.DataFrame:
        run_lengths = tokens["run"].rle().struct.field("len").to_numpy().astype(np.int64)
        run_ends = np.cumsum(run_lengths).repeat(run_lengths)
        suffixes = Sequences(tokens["word"].to_numpy(), np.arange(len(tokens)), run_ends)
        mask = tokens.with_columns(can_start=can_start)["can_start"].to_numpy()
        return score_prefixes(
            tokens["row"].to_numpy()[mask], suffixes[mask], names.token_strings, _MAX_PHRASE_LENGTH, " ", min_score
        )

    tokens = names.tokens.filter(korean=False)
    right_branching = score_phrases(tokens, pl.lit(True), _MIN_PHRASE_SCORE)
    last_token_ids = Vocabulary(names.token_strings).encode(right_branching["word"].str.split(" ").list.last())
    reversed_phrases = score_phrases(tokens.reverse(), pl.col("word").is_in(last_token_ids.astype(np.int32)), 0)
    left_branching = reversed_phrases.select(pl.col("word").str.split(" ").list.reverse().list.join(" "))
    return right_branching.join(left_branching, on="word", how="semi").with_columns(kind=pl.lit(COMPOUND))


def _compute_tfidf(occurrences: pl.DataFrame, name_groups: pl.DataFrame) -> pl.DataFrame:
    """Return each word's `tfidf`, summed over the groups. Sublinear TF keeps a large group from dominating the mean."""
    counts = occurrences.join(name_groups, on="row").group_by("word", "group").agg(len=pl.col("row").n_unique())
    sums = counts.group_by("word").agg(tf=(1 + pl.col("len").log()).sort().sum(), group_count=pl.len())
    idf = 1 + ((1 + name_groups["group"].n_unique()) / (1 + pl.col("group_count"))).log()
    return sums.select("word", tfidf=pl.col("tf") * idf)


def _normalize_reviews(reviews: pl.DataFrame | None) -> pl.DataFrame:
    """Return one Boolean `review` for each normalized `word`. If two variants conflict, the word is rejected."""
    if reviews is None:
        return pl.DataFrame(schema={"word": pl.String, "review": pl.Boolean})
    normalized = reviews.select(
        word=normalize_words(pl.col("word").cast(pl.String)), review=pl.col("keep").cast(pl.Boolean)
    )
    return normalized.drop_nulls().filter(pl.col("word") != "").group_by("word").agg(pl.col("review").all())
