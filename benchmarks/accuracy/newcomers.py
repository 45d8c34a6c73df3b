"""Measures recall for cold-start suppliers that are described only by their item names, compared with popularity.

It uses 5-fold cross-validation over the suppliers. To prevent leakage, each item name loses every comma-separated
field that contains, or is a prefix of, any supplier's name, and also its second field, which is the manufacturer.
"""

import polars as pl
from datasets import build_parser, read_string_csv

import whynext
from whynext.persistence.tombstones import compute_company_keys
from whynext.utils.progress import suppress_logging

FOLD_COUNT = 5
K = 20
MIN_BUYER_COUNT = 3  # Suppliers with at least this many buyers are also reported separately.


def remove_company_names(item_names: pl.Series, company_keys: list[str]) -> list[str]:
    """Return the distinct `item_names` without their second field and the fields that match `company_keys`."""

    def is_company_name(field: str) -> bool:
        return any(key in field or (len(field) > 1 and key.startswith(field)) for key in company_keys)

    descriptions = []
    for item_name in item_names.unique().sort():
        fields = [field.strip().lower() for field in item_name.split(",")]
        remaining_fields = [field for field in fields[:1] + fields[2:] if not is_company_name(field)]
        descriptions.append(", ".join(remaining_fields) or "?")
    return descriptions


def compute_recall(recommended_buyers: pl.Series, relevant_buyers: set[str]) -> float:
    return len(relevant_buyers & set(recommended_buyers)) / len(relevant_buyers)


def evaluate_fold(invoices: pl.DataFrame, test_suppliers: pl.Series, company_keys: list[str]) -> list[dict]:
    """Fit without `test_suppliers`, and return the recalls of each one that has a buyer in the training set."""
    is_test_supplier = pl.col("supplier").is_in(test_suppliers.implode())
    train = invoices.filter(~is_test_supplier)
    buyer_degrees = train.group_by("buyer").agg(degree=pl.n_unique("supplier"))
    buyers_by_popularity = buyer_degrees.sort("degree", "buyer", descending=True)["buyer"]
    train_buyers = set(buyers_by_popularity)
    with suppress_logging():
        model = whynext.fit_prospects(train)

    results = []
    for _, supplier_invoices in invoices.filter(is_test_supplier).group_by("supplier"):
        relevant_buyers = set(supplier_invoices["buyer"]) & train_buyers
        if not relevant_buyers:
            continue
        descriptions = remove_company_names(supplier_invoices["item"], company_keys)
        with suppress_logging():
            recommended_buyers = model.recommend(sells=descriptions, k=K, reasons=False)["target"]
        results.append(
            {
                "model_recall": compute_recall(recommended_buyers, relevant_buyers),
                "popularity_recall": compute_recall(buyers_by_popularity[:K], relevant_buyers),
                "buyer_count": len(relevant_buyers),
            }
        )
    return results


def main() -> None:
    options = build_parser(__doc__, ["korea"]).parse_args()
    invoices = read_string_csv(options.data / "korea" / "train.csv")
    suppliers = invoices["supplier"].unique().sort().shuffle(0)
    company_keys = compute_company_keys(suppliers.to_list())
    results = []
    for fold in range(FOLD_COUNT):
        results += evaluate_fold(invoices, suppliers.gather_every(FOLD_COUNT, fold), company_keys)

    recalls = pl.DataFrame(results)
    segments = {
        "all": recalls,
        f"with {MIN_BUYER_COUNT} buyers or more": recalls.filter(pl.col("buyer_count") >= MIN_BUYER_COUNT),
    }
    for segment, rows in segments.items():
        model_recall = rows["model_recall"].mean()
        popularity_recall = rows["popularity_recall"].mean()
        print(
            f"{segment} ({len(rows):,}): Recall@{K} {model_recall:.3f}, "
            f"popularity {popularity_recall:.3f}, {model_recall / popularity_recall:.2f} times"
        )


if __name__ == "__main__":
    main()
