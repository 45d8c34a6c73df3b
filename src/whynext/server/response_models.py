"""Response bodies. Polars serializes them, and the classes only define the public OpenAPI schemas."""

import json
from typing import Any, Literal

import polars as pl
from fastapi import Response
from pydantic import BaseModel


def serialize_fields(**fields: object) -> str:
    """Return a JSON object of `fields`, in which a DataFrame is an array of row objects."""
    pairs = (
        f'"{name}":{value.write_json() if isinstance(value, pl.DataFrame) else json.dumps(value)}'
        for name, value in fields.items()
    )
    return "{" + ",".join(pairs) + "}"


def build_json_response(**fields: object) -> Response:
    return Response(serialize_fields(**fields), media_type="application/json")


class Problem(BaseModel):
    detail: str


class Node(BaseModel):
    type: str
    id: str
    name: str


class Part(BaseModel):
    signal: str
    value: float


class Path(BaseModel):
    nodes: list[Node]
    relations: list[str]
    weights: list[float]


class Recommendation(BaseModel):
    query: str
    rank: int | None
    target: str
    name: str
    score: float
    reason: str | None
    base: float | None = None
    parts: list[Part] | None = None
    paths: list[Path] | None = None
    shared_keywords: str | None = None
    similar_customers: str | None = None
    query_name: str | None = None


class Recommendations(BaseModel):
    recommendations: list[Recommendation]
    notes: list[str]


class Results(BaseModel):
    """One for each query, in order."""

    results: list[Recommendations | Problem]


class Explanation(BaseModel):
    explanation: Recommendation
    picture: str | None
    notes: list[str]


class Intention(BaseModel):
    intention: str
    score: float
    sessions: int


class Related(Intention):
    relation: str
    other: str
    origin: str


class Intentions(BaseModel):
    intentions: list[Intention]
    related: list[Related]
    notes: list[str]


class Ranked(BaseModel):
    rank: int
    name: str
    score: float


class Product(Ranked):
    item: str


class Products(BaseModel):
    products: list[Product]
    notes: list[str]


class Firm(Ranked):
    id: str
    reason: str


class Firms(BaseModel):
    firms: list[Firm]
    notes: list[str]


class Nodes(BaseModel):
    nodes: list[Node]
    notes: list[str]


class Neighbour(Node):
    relation: str
    direction: Literal["out", "in"]
    total: int
    score: float
    support: int
    origin: str


class Neighbours(BaseModel):
    node: Node
    neighbours: list[Neighbour]
    notes: list[str]


class Filter(BaseModel):
    column: str
    numeric: bool
    values: list[str]


class Filters(BaseModel):
    filters: list[Filter]


class About(BaseModel):
    job: Literal["sessions", "prospects", "graph"]
    query_type: str
    target_type: str
    types: list[str]
    intentions: bool
    supplier: Node | None
    anonymous: bool
    open_types: list[str]
    limits: dict[str, int]


class Summary(BaseModel):
    version: int
    nodes: dict[str, int]
    edges: dict[str, int]
    notes: list[str]
    method: str
    ranker: bool
    accuracy: list[dict[str, Any]]
    accuracy_source: str


class Health(BaseModel):
    status: Literal["ok", "degraded"]
    version: int
    problems: list[str]
