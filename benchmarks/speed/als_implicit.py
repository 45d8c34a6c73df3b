"""Times implicit's ALS from an invoice file to a fitted model. A grid search of 18 settings holds out 10% of pairs."""

import itertools
import sys
import time

start = time.perf_counter()

import common  # noqa: E402
import numpy as np  # noqa: E402
import pandas as pd  # noqa: E402
from implicit.als import AlternatingLeastSquares  # noqa: E402
from implicit.evaluation import ranking_metrics_at_k  # noqa: E402
from scipy import sparse  # noqa: E402
from threadpoolctl import threadpool_limits  # noqa: E402

K = 20
threadpool_limits(1, "blas")  # implicit recommends single-threaded BLAS.


def build_matrix(mask: np.ndarray) -> sparse.csr_matrix:
    return sparse.csr_matrix((np.ones(mask.sum(), "f"), (rows[mask], columns[mask])), (len(suppliers), len(buyers)))


def fit_model(hyperparameters: tuple[int, int, int], user_items: sparse.csr_matrix) -> AlternatingLeastSquares:
    model = AlternatingLeastSquares(*hyperparameters, random_state=0)
    model.fit(user_items, show_progress=False)
    return model


def compute_validation_ndcg(hyperparameters: tuple[int, int, int]) -> float:
    return ranking_metrics_at_k(fit_model(hyperparameters, train), train, validation, K, show_progress=False)["ndcg"]


pairs = pd.read_csv(sys.argv[1], usecols=["supplier", "buyer"]).drop_duplicates()
(rows, suppliers), (columns, buyers) = pd.factorize(pairs["supplier"]), pd.factorize(pairs["buyer"])
is_validation = np.random.default_rng(0).random(len(pairs)) < 0.1
train, validation = build_matrix(~is_validation), build_matrix(is_validation)
parameter_grid = itertools.product((16, 32, 64), (1, 10, 100), (1, 10))  # Factors, regularization and alpha.
model = fit_model(max(parameter_grid, key=compute_validation_ndcg), all_pairs := train + validation)
seconds = time.perf_counter() - start

top_buyers = model.recommend(np.arange(len(suppliers)), all_pairs, K)[0]
recommendations = {
    "query": suppliers.repeat(K),
    "rank": np.tile(np.arange(K) + 1, len(suppliers)),
    "target": buyers[top_buyers.ravel()],
}
pd.DataFrame(recommendations).to_csv(common.RECOMMENDATIONS_PATH, index=False)
common.write_result(seconds=seconds)
