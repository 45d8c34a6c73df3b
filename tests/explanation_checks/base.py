"""The sentence parser, and the invariants that hold for every job."""

import re
import unicodedata
from collections import defaultdict
from xml.etree import ElementTree

from whynext.reports.path_diagram import render_svg

INVARIANTS = {
    "unparsed": "a clause matches no known template",
    "part": "a clause belongs to no part that raised the score",
    "paths": "a named entity is not in the paths",
    "picture": "a node of the paths is not in the picture",
    "next_step": "nobody took the likely next step",
    "claim": "another claim or a count is false in the rows",
    "goods": "shared_keywords has goods that the supplier did not sell or the buyer did not buy",
    "customers": "similar_customers has a firm that is no customer or has nothing in common with the buyer",
    "leak": "the paths identify another session, supplier or user",
}
QUOTED = "\u201c(?P<{}>.+?)\u201d"
COUNT = r"(?P<count>[\d,]+)"
FALLBACKS = {
    "no_part": "is a long shot: no part raised its score",
    "no_evidence": "is ranked mainly on its (?P<label>.+) score, with no specific evidence to show",
    "no_tie": "(?:is a long shot: we can show no tie|has no close tie) to .+",
}
GENERAL_CLAUSES = {"popular", "trend", "new_user", "recent_line", *FALLBACKS}
"""Clauses that do not tie the target to the query."""


def is_name(text, name):
    """Whether `text` is `name`, or its truncated form."""
    return text == name or (text.endswith("\u2026") and name.startswith(text[:-1]))


def normalize_text(text):
    folded = re.sub(r"['\u2019]s?\b", "", unicodedata.normalize("NFKC", text).lower())
    return re.sub(r"[\W_]", "", folded)


def group_values(table, key_column, value_column):
    """Return a dictionary from each key to the set of its values, which is empty for an unknown key."""
    groups = table.select(key_column, value_column).drop_nulls().unique().group_by(key_column).agg(value_column)
    return defaultdict(set, {key: set(values) for key, values in groups.iter_rows()})


def parse_count(fields):
    return int(fields["count"].replace(",", ""))


class Checker:
    """Subclasses define `templates`, `get_feature_groups` and a method `check_<clause type>` for each template."""

    templates = FALLBACKS

    def __init__(self):
        self._patterns = {name: re.compile(template) for name, template in self.templates.items()}
        clause_prefixes = "is|was|has|buys|suits|shares|tends|more often"
        self._separator = re.compile(rf"(?:;|(?<=\u201d), and) (?=(?:{clause_prefixes}) )")

    def parse(self, reason):
        """Return the type and the fields of each clause. The type is None if no template matches."""
        clauses = []
        pending = ""
        for text in self._separator.split(reason[0].lower() + reason[1:-1]):
            # A separator inside a quoted name leaves a quotation mark open.
            pending = f"{pending}; {text}" if pending else text
            if pending.rfind("\u201c") > pending.rfind("\u201d"):
                continue
            matches = ((name, pattern.fullmatch(pending)) for name, pattern in self._patterns.items())
            clauses.append(next(((name, match.groupdict()) for name, match in matches if match), (None, {})))
            pending = ""
        return clauses or [(None, {})]

    def check(self, row, query=None, *, picture=True):
        """Return the violated invariants and the clause types of one row. `query` describes a new query."""
        self.row = row
        self.violations = set()
        self.nodes = [node for path in row["paths"] for node in path["nodes"]]
        self.contributions = {contribution["signal"]: contribution["value"] for contribution in row["parts"]}
        self.anchors = []
        self.set_query(query)
        clauses = self.parse(row["reason"])
        for clause_type, fields in clauses:
            if clause_type is None:
                self.violations.add("unparsed")
            elif clause_type in FALLBACKS:
                self.check_fallback(clause_type, fields)
            else:
                self.require(
                    "part",
                    any(self.contributions.get(name, 0) > 0 for name in self.get_feature_groups(clause_type, fields)),
                )
                getattr(self, f"check_{clause_type}")(fields)
        for node in self.nodes:
            self.require("leak", node["type"] != self.query_type or node["id"] == row["query"])
            self.require("leak", not (node["type"].endswith("_count") and node["id"]))
        self.check_columns()
        if picture:
            titles = {title.text for title in ElementTree.fromstring(render_svg(row).encode()).iterfind(".//{*}title")}
            self.require("picture", all(node["name"] in titles for node in self.nodes if node["id"] != row["query"]))
        return self.violations, [clause_type for clause_type, _ in clauses]

    def require(self, invariant, condition):
        if not condition:
            self.violations.add(invariant)

    def require_in_paths(self, text, node_type=None):
        names = (node["name"] for node in self.nodes if node_type in (None, node["type"]))
        self.require("paths", any(is_name(text, name) for name in names))

    def check_fallback(self, clause_type, fields):
        if clause_type == "no_part":
            self.require(
                "claim", all(value < 0.0051 for name, value in self.contributions.items() if name != "not shortlisted")
            )
        elif clause_type == "no_evidence":
            self.require("part", self.contributions.get(fields["label"], 0) > 0)

    def check_columns(self):
        """Check the job's additional columns."""


def list_edges(model):
    """Return each node's neighbors by relation, for claims that rest on generated edges and not on input rows."""
    edges = defaultdict(lambda: defaultdict(set))
    query = (
        "SELECT relation, h.id, t.id AS tail_id FROM edges JOIN nodes h ON head = h.key JOIN nodes t ON tail = t.key"
    )
    for relation, head, tail in model.graph.sql(query).iter_rows():
        edges[relation][head].add(tail)
        if relation in ("similar_to", "simultaneous"):
            edges[relation][tail].add(head)
    return edges


def get_names(model):
    """Return each target's name by its id."""
    return dict(model.graph.sql(f"SELECT id, name FROM nodes WHERE type = '{model.target_type}'").iter_rows())
