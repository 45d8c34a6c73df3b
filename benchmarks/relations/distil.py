"""Measures the distilled scorer's throughput, and the fraction of its teacher's AUC gain over cosine that it retains.

As in a fit, the student is trained on the teacher's log-odds for other pairs of the same intentions, and on no label.
"""

import time

import numpy as np
import polars as pl
from calibrate import PAIRS, SCORER
from sklearn.metrics import roc_auc_score

from whynext.data.vocabulary import Vocabulary
from whynext.graph.schema import SIMULTANEOUS
from whynext.intentions.distillation import Student
from whynext.intentions.relations import create_teacher
from whynext.linalg.dense import compute_pair_dots, normalize_vectors
from whynext.llm.cache import CallCache
from whynext.llm.embedder import ENGLISH_EMBEDDER, SentenceEmbedder

TRAINING_PAIR_COUNT = 504  # The screening stage's training set size with the default `relation_calls`.
SYNTHETIC_VECTOR_COUNT = 50_000
SYNTHETIC_PAIR_COUNT = 1_000_000
EMBEDDING_DIM = 384


def sample_training_pairs(test_pairs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sample index pairs of intentions from one domain that are not in `test_pairs`. Both have the shape (pairs, 2)."""
    intentions = pl.concat(PAIRS.select("domain", row=test_pairs[:, column]) for column in (0, 1))
    intentions = intentions.unique().sort(pl.all())
    domain_pairs = intentions.join(intentions, on="domain", maintain_order="left_right")
    domain_pairs = domain_pairs.filter(pl.col("row") < pl.col("row_right")).drop("domain")
    excluded_pairs = set(map(frozenset, test_pairs.tolist()))
    candidates = [pair for pair in domain_pairs.rows() if frozenset(pair) not in excluded_pairs]
    return rng.permutation(candidates)[:TRAINING_PAIR_COUNT]


def report_gain(rng: np.random.Generator) -> None:
    vocabulary = Vocabulary.from_columns(PAIRS["head"], PAIRS["tail"])
    texts = vocabulary.ids.to_list()
    embeddings = SentenceEmbedder(ENGLISH_EMBEDDER, CallCache(), "cpu").embed(texts)
    test_pairs = np.column_stack([vocabulary.encode(PAIRS["head"]), vocabulary.encode(PAIRS["tail"])])
    training_pairs = sample_training_pairs(test_pairs, rng)
    teacher = create_teacher(SCORER, SIMULTANEOUS, texts)
    student = Student(embeddings)
    student.fit(training_pairs, teacher(training_pairs))

    is_related = PAIRS["label"] != "none"
    cosines = compute_pair_dots(embeddings, test_pairs[:, 0], embeddings, test_pairs[:, 1])
    cosine_auc = roc_auc_score(is_related, cosines)
    teacher_auc = roc_auc_score(is_related, teacher(test_pairs)[:, 0])
    student_auc = roc_auc_score(is_related, student.predict(test_pairs)[:, 0])
    print(
        f"AUC on {len(test_pairs)} pairs: cosine {cosine_auc:.3f}, teacher {teacher_auc:.3f}, student {student_auc:.3f}"
    )
    print(f"The student keeps {(student_auc - cosine_auc) / (teacher_auc - cosine_auc):.0%} of the gain.")


def report_throughput(rng: np.random.Generator) -> None:
    student = Student(normalize_vectors(rng.standard_normal((SYNTHETIC_VECTOR_COUNT, EMBEDDING_DIM), dtype=np.float32)))
    pairs = rng.integers(SYNTHETIC_VECTOR_COUNT, size=(SYNTHETIC_PAIR_COUNT, 2))
    student.fit(pairs[:TRAINING_PAIR_COUNT], rng.standard_normal((TRAINING_PAIR_COUNT, 1)))
    start_time = time.perf_counter()
    student.predict(pairs)
    throughput = len(pairs) / (time.perf_counter() - start_time)
    print(f"{throughput:,.0f} pairs a second, among {SYNTHETIC_VECTOR_COUNT:,} synthetic vectors")


if __name__ == "__main__":
    report_gain(np.random.default_rng(0))
    report_throughput(np.random.default_rng(0))
