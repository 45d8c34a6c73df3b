"""Migrates a version in format 1, which has no decisions file and no checksums of its training rows."""

import zlib
from pathlib import Path
from typing import Any

import polars as pl

from whynext.graph.store import Graph
from whynext.io.remote import RemotePath
from whynext.persistence.decisions import Decisions
from whynext.persistence.tombstones import Tombstones

_REJECTED_TABLE = "rejected"
_BEFORE_ANY_DECISION = 0.0


def read_decisions(version: Path | RemotePath, manifest: dict[str, Any]) -> Decisions:
    """Collect the decisions from the manifest, the tables and the training rows."""
    decisions = Decisions()
    forgotten = manifest.get("forgotten", {})
    if forgotten.get("marks"):
        decisions = decisions.add_tombstones(Tombstones(hashes_by_salt={forgotten["salt"]: forgotten["marks"]}))
    if _REJECTED_TABLE in manifest["tables"]:
        decisions = decisions.add_rejected_edges(_read_table(version, manifest, _REJECTED_TABLE))
    reviews = {}
    for name in ("verdicts", "merges"):
        file = version / "rows" / f"{name}.parquet"
        if name in manifest["rows"] and file.exists():
            reviews[name] = pl.read_parquet(file.read_bytes())
    # A model that was deployed without its training rows still lists the reviewed words.
    if "verdicts" in manifest["rows"] and "verdicts" not in reviews and "words" in manifest["tables"]:
        reviews["verdicts"] = _read_table(version, manifest, "words").filter("reviewed")
    return decisions.add_reviews(reviews, _BEFORE_ANY_DECISION) if reviews else decisions


def migrate_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Return `manifest` in the current format. `read_decisions` takes over the entries that this removes."""
    migrated = {key: value for key, value in manifest.items() if key != "forgotten"}
    migrated["tables"] = [name for name in manifest["tables"] if name != _REJECTED_TABLE]
    if "layout" in manifest:
        migrated["layout"] = manifest["layout"] | {"ease_noise_level": 0.0}
    return migrated


def verify_rows(rows: dict[str, pl.DataFrame], manifest: dict[str, Any], graph: Graph) -> None:
    """Raise ValueError unless the interactions in `rows` are the edges of `graph`, which has a checksum."""
    if manifest["job"] == "sessions":
        from whynext.io.sessionization import sessionize_events

        interactions, _ = sessionize_events(rows["events"])
        head_type, relation, tail_type = "item", "in_session", "session"
    elif manifest["job"] == "prospects":
        interactions = rows["lines"]
        head_type, relation, tail_type = "supplier", "sells_to", "buyer"
    else:
        interactions = rows["lines"]
        head_type, relation, tail_type = "user", "interacts_with", "item"
    pairs = interactions.select(head_type, tail_type).unique()
    keys = {"head": graph.find_keys(head_type, pairs[head_type]), "tail": graph.find_keys(tail_type, pairs[tail_type])}
    row_pairs = pl.DataFrame(keys).cast(pl.Int32).unique()
    edges = graph.scan_edges().filter(relation=relation).select("head", "tail").unique().collect()
    missing_count = len(edges.join(row_pairs, on=["head", "tail"], how="anti"))
    # The k-core filter leaves rows that are no edge.
    has_extra_rows = len(row_pairs) > len(edges) and manifest["settings"].get("core", 1) == 1
    if missing_count or has_extra_rows:
        raise ValueError("the training rows do not match the graph")


def _read_table(version: Path | RemotePath, manifest: dict[str, Any], name: str) -> pl.DataFrame:
    file_name = f"{name}.parquet"
    data = (version / file_name).read_bytes()
    if zlib.crc32(data) != manifest["checksums"][file_name]:
        raise ValueError(f"{file_name} does not match its checksum")
    return pl.read_parquet(data)
