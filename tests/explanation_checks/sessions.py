"""Checks the sessions job's clauses against the events and the catalog."""

from collections import defaultdict

from explanation_checks.base import (
    COUNT,
    FALLBACKS,
    QUOTED,
    Checker,
    group_values,
    is_name,
    normalize_text,
    parse_count,
)


class SessionChecker(Checker):
    """`events` has `session` and `item` in order, and optionally `user` and `time`. `edges` is from `list_edges`."""

    query_type = "session"
    _ANCHOR = f"(?:that item|it|{QUOTED.format('anchor')})"
    _SERVED_INTENTION = "suits shoppers who want to (?P<served>.+)"
    _LINKED_INTENTION = "this shopper's likely wish to (?P<linked>.+)"
    templates = FALLBACKS | {
        "next_step": f"is a likely next step after {_ANCHOR}(?:, a step taken in {COUNT} sessions?)?",
        "later": f"was chosen after {_ANCHOR} in {COUNT} sessions?",
        "neighbor": f"is linked to {_ANCHOR} through {QUOTED.format('neighbor')}, "
        "which shoppers chose with each of them",
        "together": f"was chosen together with {_ANCHOR} in {COUNT} sessions?",
        "order": f"(?:more often comes after|tends to be chosen at a later stage than) {_ANCHOR}"
        f"(?: than before, as in {COUNT} sessions)?",
        "similar": f"is similar to {_ANCHOR}",
        "same_group": f"has the same (?P<group>brand|category) as {_ANCHOR}",
        "next_group": f"is of a (?P<group>brand|category) that (?:followed|often follows) that of {_ANCHOR}"
        f"(?: in {COUNT} sessions)?",
        "popular": f"is popular: it was chosen in {COUNT} sessions",
        "trend": f"(?:was popular at the time|is popular lately)(?:: it was chosen in {COUNT} sessions in the "
        "(?:30 days up to this one|(?P<is_last>log's last 30 days)))?",
        "repeat": "was already chosen in this session",
        "history": f"was chosen by this shopper on {COUNT} earlier visits?",
        "intention": f"{_SERVED_INTENTION}, (?:as this shopper seems to|"
        f"which (?P<relation>tends to come after|can follow from|goes with|like) {_LINKED_INTENTION})",
    }

    def __init__(self, events, catalog, names, edges):
        super().__init__()
        self.names = names
        self.edges = edges
        self.sessions = dict(events.group_by("session").agg("item").iter_rows())
        self.item_sessions = group_values(events, "item", "session")
        first_events = events.unique("session", keep="first").to_dicts()
        self.users = {event["session"]: event.get("user") for event in first_events}
        self.times = {event["session"]: event["time"] for event in first_events if event.get("time")}
        products = {} if catalog is None else {product["item"]: product for product in catalog.to_dicts()}
        self.labels = {
            group: {item: products.get(item, {}).get(group) for item in names} for group in ("brand", "category")
        }
        self.steps = {"item": self.list_steps({item: item for item in names})}
        self.steps |= {group: self.list_steps(labels) for group, labels in self.labels.items()}

    def list_steps(self, labels):
        """Return the sessions in which the second label directly follows the first, by pair of labels."""
        steps = defaultdict(set)
        for session, items in self.sessions.items():
            for index in range(1, len(items)):
                steps[labels[items[index - 1]], labels[items[index]]].add(session)
        return steps

    def set_query(self, query):
        self.items = query["items"] if query else self.sessions[self.row["query"]]
        self.target = self.row["target"]

    def get_feature_groups(self, clause_type, fields):
        return {
            "next_step": ["sequence model"],
            "later": ["sequence model"],
            "neighbor": ["sequence model", "co-occurrence"],
            "together": ["chosen together", "co-occurrence"],
            "order": ["usual order"],
            "similar": ["similar text", "titles"],
            "popular": ["popularity"],
            "trend": ["recent popularity"],
            "repeat": ["repeat"],
            "history": ["earlier visits"],
            "intention": ["intentions", "relations", "concepts"],
        }.get(clause_type, [fields.get("group")])

    def check_anchor(self, fields, is_true, invariant="claim"):
        """The named item must be in the session and in the paths, and `is_true(item)` must hold for it."""
        if fields["anchor"]:
            self.require_in_paths(fields["anchor"], "item")
            self.anchors = [item for item in self.items if is_name(fields["anchor"], self.names[item])]
        self.require(invariant, any(map(is_true, self.anchors)))

    def matches_count(self, fields, sessions):
        return bool(sessions) and (fields["count"] is None or parse_count(fields) == len(sessions))

    def find_ordered_sessions(self, first, second):
        common = self.item_sessions[first] & self.item_sessions[second]
        return [
            session for session in common if second in self.sessions[session][self.sessions[session].index(first) + 1 :]
        ]

    def check_next_step(self, fields):
        self.check_anchor(
            fields, lambda item: self.matches_count(fields, self.steps["item"][item, self.target]), "next_step"
        )

    def check_later(self, fields):
        self.check_anchor(
            fields, lambda item: self.matches_count(fields, self.find_ordered_sessions(item, self.target))
        )

    def check_together(self, fields):
        sessions = self.item_sessions[self.target]
        self.check_anchor(fields, lambda item: self.matches_count(fields, sessions & self.item_sessions[item]))

    def check_order(self, fields):
        def is_majority_order(item):
            after = self.find_ordered_sessions(item, self.target)
            return self.matches_count(fields, after) and len(after) > len(self.find_ordered_sessions(self.target, item))

        self.check_anchor(fields, is_majority_order)

    def check_neighbor(self, fields):
        self.require_in_paths(fields["neighbor"], "item")
        neighbors = [self.item_sessions[node["id"]] for node in self.nodes if is_name(fields["neighbor"], node["name"])]
        neighbors = [sessions for sessions in neighbors if sessions & self.item_sessions[self.target]]
        self.check_anchor(fields, lambda item: any(sessions & self.item_sessions[item] for sessions in neighbors))

    def check_similar(self, fields):
        similar = self.edges["similar_to"]
        self.check_anchor(fields, lambda item: similar[item] & (similar[self.target] | {self.target}))

    def check_same_group(self, fields):
        labels = self.labels[fields["group"]]
        self.check_anchor(fields, lambda item: labels[item] and labels[item] == labels[self.target])

    def check_next_group(self, fields):
        labels = self.labels[fields["group"]]
        steps = self.steps[fields["group"]]

        def is_followed(item):
            pair = labels[item], labels[self.target]
            return all(pair) and len(steps[pair]) > 1 and self.matches_count(fields, steps[pair])

        self.check_anchor(fields, is_followed)

    def check_popular(self, fields):
        self.require("claim", self.matches_count(fields, self.item_sessions[self.target]))

    def check_trend(self, fields):
        end = self.times.get(self.row["query"]) or max(self.times.values())
        self.require("claim", fields["count"] is None or bool(fields["is_last"]) != (self.row["query"] in self.times))
        recent = {session for session, time in self.times.items() if 0 <= (end - time).total_seconds() < 30 * 86400}
        mean_count = sum(len(set(self.sessions[session])) for session in recent) / len(self.names)
        sessions = recent & self.item_sessions[self.target]
        self.require("claim", self.matches_count(fields, sessions) and len(sessions) > mean_count)

    def check_repeat(self, fields):
        self.require("claim", self.target in self.items)

    def check_history(self, fields):
        query = self.row["query"]
        own_sessions = [
            session for session in self.item_sessions[self.target] if self.users[session] == self.users[query]
        ]
        previous_sessions = [session for session in own_sessions if self.times[session] < self.times[query]]
        self.require("claim", self.matches_count(fields, previous_sessions))

    def find_intentions(self, text):
        """Return the ids of the paths' intentions that `text` is the phrase of."""
        phrase = normalize_text(text)
        intentions = [node for node in self.nodes if node["type"] == "intention"]
        matches = {node["id"] for node in intentions if normalize_text(node["name"]) in (phrase, f"to{phrase}")}
        self.require("paths", matches)
        return matches

    def check_intention(self, fields):
        linked_text = fields["linked"] or fields["served"]
        if fields["relation"] == "like":
            linked_text, concept = linked_text.rsplit(" is about ", 1)
            self.require_in_paths(concept, "concept")
        served = self.find_intentions(fields["served"])
        linked = self.find_intentions(linked_text)
        self.require("claim", served & self.edges["serves"][self.target])
        if self.row["query"] in self.sessions:
            self.require("claim", linked & self.edges["has_intention"][self.row["query"]])
        relations = {"tends to come after": "before", "can follow from": "causes", "goes with": "simultaneous"}
        if fields["relation"] in relations:
            self.require(
                "claim", any(self.edges[relations[fields["relation"]]][linked_id] & served for linked_id in linked)
            )
        elif fields["relation"]:
            concepts = self.edges["has_concept"]
            self.require(
                "claim", any(concepts[served_id] & concepts[linked_id] for served_id in served for linked_id in linked)
            )
