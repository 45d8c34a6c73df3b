"""Request bodies. The class names are the OpenAPI schema names, and so are public.

An id list never accepts a single string, which the Python API would open as a file.
"""

from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from whynext.server import limits

Text = Annotated[str, Field(max_length=limits.MAX_TEXT_LENGTH)]
Id = Text | int
Count = Annotated[int, Field(ge=1, le=limits.MAX_K, description="How many rows at most.")]
_ItemIds = Annotated[list[Id], Field(max_length=limits.MAX_SESSION_ITEM_COUNT)]
_ListedIds = Annotated[list[Id], Field(max_length=limits.MAX_LISTED_ID_COUNT)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Session(Body):
    key: Id | None = Field(None, alias="for", description="A session, supplier or user of the fitted data.")
    items: _ItemIds | None = Field(None, description="A new session's or user's items, in order.")


class Query(Session):
    """Either `for`, or a description of a new session, user or supplier."""

    sells: Annotated[list[Text], Field(max_length=limits.MAX_CONDITION_COUNT)] | Text | None = Field(
        None, description="What a new supplier sells."
    )
    industry: Id | None = Field(None, description="A new supplier's industry, by code or name.")
    customers: _ItemIds | None = Field(None, description="A new supplier's customers.")

    def get_new_query_fields(self) -> dict[str, Any]:
        fields = {"items": self.items, "sells": self.sells, "industry": self.industry, "customers": self.customers}
        return {name: value for name, value in fields.items() if value is not None}


class ListFilters(Body):
    where: list[Text] | None = Field(
        None,
        max_length=limits.MAX_CONDITION_COUNT,
        description="Conditions such as city=Leeds, city!=York or price<20.",
    )
    only: _ListedIds | None = Field(None, description="Keep only the targets with these ids or names.")
    exclude: _ListedIds | None = Field(None, description="Leave out the targets with these ids or names.")

    def get_filters(self) -> dict[str, Any]:
        """Return the Python API's keyword arguments `where`, `only` and `exclude`."""
        return {"where": self.where, "only": self.only, "exclude": self.exclude}


class Options(ListFilters):
    k: Count = 10
    reasons: bool = Field(True, description="False leaves out the reasons, parts and paths, which is faster.")

    def get_options(self) -> dict[str, Any]:
        """Return the keyword arguments of `recommend_many`."""
        return {"k": self.k, "reasons": self.reasons, **self.get_filters()}


class Recommend(Options, Query):
    pass


class Batch(Options):
    queries: list[Query] = Field(min_length=1, max_length=limits.MAX_BATCH_QUERY_COUNT)

    @model_validator(mode="after")
    def _validate_row_count(self) -> Self:
        if len(self.queries) * self.k > limits.MAX_BATCH_ROW_COUNT:
            raise ValueError(f"The number of queries times k is {limits.MAX_BATCH_ROW_COUNT:,} at most")
        return self


class Explain(ListFilters, Query):
    target: Id
    picture: bool = Field(False, description="Also draw the paths, as SVG text.")


class Wish(Body):
    text: Text = Field(description="An intention in the shopper's own words.")
    k: Count = 10
