"""Checks the clauses of the prospects and graph jobs against the invoice lines, or the interactions and triples."""

import re
from collections import defaultdict

import polars as pl

from explanation_checks.base import COUNT, FALLBACKS, Checker, group_values, is_name, normalize_text, parse_count

_ATTRIBUTES = "(?P<facts>\u201c.+?\u201d)"
_ANCHORS = "(?:th(?:at|ose) (?:customer|choice)s?|your (?:customer|earlier choice)s? (?P<anchors>.+?))"
_GROUP_BY_LABEL = {"": "keywords", "industry": "industry", "supplier industry": "its suppliers' industries"}


def split_quoted(text):
    return text[1:-1].split("\u201d and \u201c")


def normalize_label(name):
    return name.removeprefix("attribute:").rsplit(".", 1)[-1].replace("_", " ").lower()


class KgChecker(Checker):
    """`pairs` has the columns `user` and `item`, and optionally `date`."""

    templates = FALLBACKS | {
        "common_users": f"(?:buys from some of the same suppliers|is chosen by some of the same people) as {_ANCHORS}",
        "connected": f"is connected in the (?:trade )?graph to {_ANCHORS}",
        "popular": f"is (?:a popular buyer|popular), with {COUNT} (?:supplier|user)s",
        "new_user": "has (?:taken on (?:a new supplier|new suppliers)|gained a new user) lately",
        "recent_line": "has been (?:buying|chosen) lately",
    }

    def __init__(self, pairs, names):
        super().__init__()
        self.names = names
        self.user_items = group_values(pairs, "user", "item")
        self.item_users = group_values(pairs, "item", "user")
        self.attributes = defaultdict(lambda: defaultdict(set))
        """Each item's values, by label."""
        if "date" in pairs.columns:
            dates = pairs.group_by("user", "item").agg(first=pl.col("date").min(), last=pl.col("date").max())
            cutoff = pairs["date"].max() - (pairs["date"].max() - pairs["date"].min()) / 5
            self.recent_items = {name: set(dates.filter(pl.col(name) >= cutoff)["item"]) for name in ("first", "last")}

    def set_query(self, query):
        self.query = query
        self.target = self.row["target"]
        self.items = query.get("customers", query.get("items", [])) if query else self.user_items[self.row["query"]]

    def get_feature_groups(self, clause_type, fields):
        if list(self.contributions) == ["graph model"] or clause_type == "connected":
            return ["graph model"]
        if "facts" in fields or "label" in fields:
            label = self.get_label(fields)
            return [
                _GROUP_BY_LABEL.get(label),
                *(name for name in self.contributions if normalize_label(name) == label),
            ]
        return [{"common_users": "buying pattern", "popular": "popularity"}.get(clause_type, "recent activity")]

    def get_label(self, fields):
        return "supplier industry" if fields.get("buys_from") else fields.get("label") or ""

    def find_items(self, text):
        return [item for item in self.items if is_name(text, self.names[item])]

    def check_anchors(self, fields, is_true):
        """Each named item must be the query's own and in the paths, and `is_true(item)` must hold for it."""
        text = fields["anchors"]
        if text:
            # A name can contain " and " too.
            splits = [[text], *([text[: match.start()], text[match.end() :]] for match in re.finditer(" and ", text))]
            names = next((names for names in splits if all(map(self.find_items, names))), [text])
            self.anchors = list(map(self.find_items, names))
            for name in names:
                self.require_in_paths(name)
        self.require("claim", self.anchors and all(any(map(is_true, items)) for items in self.anchors))

    def has_common_user(self, item):
        return bool(self.item_users[item] & self.item_users[self.target])

    def is_connected(self, item):
        return self.has_common_user(item) or any(
            attributes[item] & attributes[self.target] for attributes in self.attributes.values()
        )

    def has_attribute(self, item, label, text):
        return any(is_name(text, value) for value in self.attributes[label][item])

    def check_common_users(self, fields):
        self.check_anchors(fields, self.has_common_user)

    def check_connected(self, fields):
        self.check_anchors(fields, self.is_connected)

    def check_popular(self, fields):
        self.require("claim", parse_count(fields) == len(self.item_users[self.target]))

    def check_new_user(self, fields):
        self.require("claim", self.target in self.recent_items["first"])

    def check_recent_line(self, fields):
        self.require("claim", self.target in self.recent_items["last"])

    def check_fact(self, fields):
        label = self.get_label(fields)
        values = split_quoted(fields["facts"])
        for value in values:
            self.require_in_paths(value)
            self.require("claim", self.has_attribute(self.target, label, value))
        if fields["with_anchors"]:
            self.check_anchors(fields, lambda item: all(self.has_attribute(item, label, value) for value in values))
        elif fields["is_own"]:
            self.require("claim", all(self.has_own_attribute(label, value) for value in values))

    def check_columns(self):
        """A count node between two items must be the number of users that they have in common."""
        for path in self.row["paths"]:
            nodes = path["nodes"]
            if len(nodes) > 2 and nodes[-2]["type"].endswith("_count") and nodes[-3]["type"] == nodes[-1]["type"]:
                common_users = self.item_users[nodes[-3]["id"]] & self.item_users[self.target]
                self.require("claim", nodes[-2]["name"].startswith(f"{len(common_users):,} "))


class GraphChecker(KgChecker):
    query_type = "user"
    templates = KgChecker.templates | {
        "fact": rf"shares {_ATTRIBUTES} \((?P<label>.+?)\) (?P<with_anchors>with) {_ANCHORS}",
        "link": rf"is linked \((?P<label>.+?)\) to {_ANCHORS}",
    }

    def __init__(self, interactions, triples, links, names):
        super().__init__(interactions, names)
        items = dict(links.select("entity", "item").iter_rows())
        for head, relation, tail in triples.select("head", "relation", "tail").iter_rows():
            self.attributes[normalize_label(relation)][items.get(head, head)].add(items.get(tail, tail))
            self.attributes[normalize_label(relation)][items.get(tail, tail)].add(items.get(head, head))

    def is_connected(self, item):
        return super().is_connected(item) or any(
            item in attributes[self.target] for attributes in self.attributes.values()
        )

    def check_link(self, fields):
        self.check_anchors(fields, lambda item: item in self.attributes[fields["label"]][self.target])


class ProspectChecker(KgChecker):
    """`invoices` are invoice lines, whose industries are words and not codes. `edges` is from `list_edges`."""

    query_type = "supplier"
    templates = KgChecker.templates | {
        "similar_suppliers": f"buys from {COUNT} suppliers? that, like you, sold {_ATTRIBUTES}",
        "similar_goods": "buys (?:goods like yours|from firms like you) or your customers'(?: suppliers)?",
        "fact": f"(?:buys|(?P<buys_from>buys from the industry)|(?:is in|has purchases with|has) the (?P<label>.+?)) "
        f"{_ATTRIBUTES}(?:, (?P<is_own>which you sell|which is yours too)"
        f"|, (?P<with_anchors>as) {_ANCHORS} (?:does|do|is|are))?",
    }

    def __init__(self, invoices, names, edges):
        super().__init__(invoices.select(pl.col("^date$"), user="supplier", item="buyer"), names)
        self.own_attributes = {"": edges["sells_keyword"]}
        self.attributes[""] = edges["bought_keyword"]
        for column in set(invoices.columns) - {"supplier", "buyer", "item", "date", "amount"}:
            label = normalize_label(column.removeprefix("buyer_") if column == "buyer_industry" else column)
            self.attributes[label] = group_values(invoices, "buyer", column)
            self.own_attributes[label] = group_values(invoices, "supplier", column)
        item_names = {name: normalize_text(name) for name in invoices["item"].drop_nulls().unique()}
        self.item_texts = {
            side: {
                company: " ".join(map(item_names.get, names))
                for company, names in group_values(invoices, side, "item").items()
            }
            for side in ("supplier", "buyer")
        }

    def get_feature_groups(self, clause_type, fields):
        return ["keywords"] if clause_type == "similar_goods" else super().get_feature_groups(clause_type, fields)

    def has_attribute(self, item, label, text):
        """A keyword must be in the text of the company's own invoice lines, as well as among its extracted keywords."""
        is_in_rows = label or normalize_text(text) in self.item_texts["buyer"].get(item, "")
        return is_in_rows and super().has_attribute(item, label, text)

    def has_sold(self, supplier, text):
        is_in_rows = normalize_text(text) in self.item_texts["supplier"].get(supplier, "")
        return is_in_rows and any(is_name(text, keyword) for keyword in self.own_attributes[""][supplier])

    def has_own_attribute(self, label, text):
        if self.query:
            return normalize_text(text).removesuffix("s") in normalize_text(str(self.query.values()))
        if not label:
            return self.has_sold(self.row["query"], text)
        return any(is_name(text, value) for value in self.own_attributes[label][self.row["query"]])

    def check_similar_suppliers(self, fields):
        [keyword] = split_quoted(fields["facts"])
        self.require_in_paths(keyword, "keyword")
        sellers = [supplier for supplier in self.item_users[self.target] if self.has_sold(supplier, keyword)]
        self.require("claim", self.has_own_attribute("", keyword) and len(sellers) == parse_count(fields))

    def check_similar_goods(self, fields):
        bought = self.attributes[""]
        has_own_keywords = bought[self.target] & self.own_attributes[""][self.row["query"]]
        self.require("claim", has_own_keywords or any(bought[self.target] & bought[item] for item in self.items))

    def check_columns(self):
        super().check_columns()
        for keyword in filter(None, self.row["shared_keywords"].split(", ")):
            self.require("goods", self.has_own_attribute("", keyword) and self.has_attribute(self.target, "", keyword))
        for name in filter(None, self.row["similar_customers"].split("; ")):
            self.require("customers", any(map(self.is_connected, self.find_items(name))))
