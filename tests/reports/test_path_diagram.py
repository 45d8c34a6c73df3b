from itertools import combinations
from xml.etree import ElementTree

import polars as pl
from hypothesis import given, settings
from hypothesis import strategies as st

from whynext.reports import path_diagram, svg
from whynext.reports.html import Heading, Svg, render_page

SVG = "{http://www.w3.org/2000/svg}"
MARKUP = "<img src=x onerror=alert(1)>"
deterministic = settings(derandomize=True, deadline=None, max_examples=40)


def make_path(nodes, relations, weights):
    nodes = [
        {"type": node_type, "id": name, "name": name} for node_type, name in (node.split(":", 1) for node in nodes)
    ]
    return {"nodes": nodes, "relations": relations, "weights": weights}


def make_keyword_path(customer, keyword, weight=0.5):
    nodes = ["supplier:A", f"buyer:{customer}", f"keyword:{keyword}", "buyer:D"]
    return make_path(nodes, ["sells_to", "bought_keyword", "bought_keyword"], [weight, 0.25, 0.0002])


def make_row(*paths, **changes):
    contributions = [{"signal": "keywords", "value": 2.0}, {"signal": "popularity", "value": -1.0}]
    columns = {"query": "A", "rank": 3, "target": "D", "name": "D", "score": 1.5, "reason": "Buys glass.", "base": 0.5}
    return columns | {"parts": contributions, "paths": list(paths)} | changes


def render_and_parse(row):
    return ElementTree.fromstring(path_diagram.render_svg(row).encode())


def iterate_boxes(root):
    """Yield each node's full name, left, top, right and bottom."""
    for group in root.iter(f"{SVG}g"):
        if (rect := group.find(f"{SVG}rect")) is not None:
            x, y, width, height = (float(rect.get(name)) for name in ("x", "y", "width", "height"))
            yield group.findtext(f"{SVG}title"), x, y, x + width, y + height


def list_texts(root):
    return [text.text for text in root.iter(f"{SVG}text")]


def count_dashed_edges(root):
    return sum(line.get("stroke-dasharray") != "none" for line in root.iter(f"{SVG}path"))


def test_shared_nodes_and_edges_are_rendered_once_from_left_to_right():
    short_path = make_path(["supplier:A", "keyword:hinges", "buyer:D"], ["sells_keyword", "bought_keyword"], [0.1, 0.1])
    root = render_and_parse(
        make_row(
            make_keyword_path("B", "glass"),
            make_keyword_path("B", "doors"),
            make_keyword_path("C", "glass", 0.125),
            short_path,
        )
    )
    assert sorted(name for name, *_ in iterate_boxes(root)) == ["A", "B", "C", "D", "doors", "glass", "hinges"]
    left = {name: x for name, x, *_ in iterate_boxes(root)}
    assert left["A"] < left["B"] == left["C"] < left["glass"] == left["doors"] == left["hinges"] < left["D"]
    assert list_texts(root).count("sells to (0.50)") == 1
    assert {"buys (0.25)", "bought by (<0.001)", "Your customers", "Prospect", "D: Buys glass."} <= set(
        list_texts(root)
    )
    lines = {group.findtext(f"{SVG}text"): group.find(f"{SVG}path") for group in root.iter(f"{SVG}g")}
    assert [lines[f"sells to ({weight})"].get("stroke-width") for weight in ("0.50", "0.12")] == ["5", "2"]
    assert root.get("role") == "img"
    assert "Buys glass." in root.get("aria-label")
    assert not count_dashed_edges(root)


def test_query_outside_the_graph_is_connected_by_a_dashed_edge():
    walk = make_path(["intention:camp", "item:D"], ["serves"], [0.7])
    root = render_and_parse(make_row(walk, query="new session", query_name="Your basket"))
    assert [name for name, *_ in iterate_boxes(root)] == ["Your basket", "camp", "D"]
    assert count_dashed_edges(root) == 1
    assert {"served by (0.70)", "Recommended item"} <= set(list_texts(root))


def test_user_and_item_with_the_same_id_are_separate_nodes():
    walk = make_path(["user:1", "item:2", "item:1"], ["interacts_with", "film.film.sequel_of"], [0.5, 0.5])
    root = render_and_parse(make_row(walk, query="1", target="1"))
    assert [name for name, *_ in iterate_boxes(root)] == ["1", "2", "1"]
    assert "sequel of (0.50)" in list_texts(root)


def test_count_nodes_between_different_items_are_not_merged():
    paths = [make_path([f"item:{item}", "session_count:", "item:D"], ["in_session"] * 2, [1, 1]) for item in "AC"]
    for path in paths:
        path["nodes"][1]["name"] = "3 sessions"
    root = render_and_parse(make_row(*paths))
    assert sorted(name for name, *_ in iterate_boxes(root)) == ["3 sessions", "3 sessions", "A", "A", "C", "D"]
    assert {"Sessions", "chosen in", "includes"} <= set(list_texts(root))


def test_row_without_paths_renders_a_placeholder_label():
    root = render_and_parse(make_row())
    assert [name for name, *_ in iterate_boxes(root)] == ["A", "D"]
    assert "no path to show" in list_texts(root)


def test_korean_wraps_by_display_width_and_keeps_its_full_name():
    assert svg.wrap_text("가나다라마바 abcdef", 50, 10, 3) == ["가나다라마", "바 abcdef"]
    assert svg.wrap_text("가" * 99, 50, 10, 2) == ["가" * 5, "가" * 4 + "\u2026"]
    assert "가" * 99 in [
        name for name, *_ in iterate_boxes(render_and_parse(make_row(make_keyword_path("가" * 99, "glass"))))
    ]


def test_user_text_is_escaped_in_svg_and_html():
    unsafe_text = f"{MARKUP}\"'\x00\ud800\uffff"
    row = make_row(
        make_keyword_path(unsafe_text, unsafe_text),
        name=unsafe_text,
        reason=unsafe_text,
        query_name=unsafe_text,
        parts=[{"signal": unsafe_text, "value": 1.0}],
    )
    assert MARKUP + "\"'" + "\ufffd" * 3 in [name for name, *_ in iterate_boxes(render_and_parse(row))]
    assert b"<img" not in path_diagram.render_html(row).encode()


def test_html_contains_rank_reason_and_signed_contribution_bars():
    html = path_diagram.render_html(make_row(make_keyword_path("B", "glass")))
    assert all(text in html for text in ("<h1>D, for A</h1>", "Number 3", "<p>Buys glass.</p>"))
    assert not any(fragment in html for fragment in ("<script", "src=", "href=", "url("))
    bars = ElementTree.fromstring(html[html.rindex("<svg") : html.rindex("</figure>")])
    assert list_texts(bars) == ["base", "+0.500", "keywords", "+2.000", "popularity", "-1.000", "total score", "+1.500"]
    _, _, positive_bar, negative_bar, _ = (
        (float(bar.get("x", 0)), float(bar.get("width"))) for bar in bars.iter(f"{SVG}rect")
    )
    assert abs(positive_bar[1] - 2 * negative_bar[1]) < 0.2
    assert abs(sum(negative_bar) - positive_bar[0]) < 0.2
    assert "Not ranked" in path_diagram.render_html(make_row(rank=None))


def test_render_page_escapes_every_section_except_svg():
    table = pl.DataFrame({MARKUP: [MARKUP, None], "pairs": [1200, 3], "recall": [0.5, None]})
    html = render_page(MARKUP, [Heading(MARKUP), MARKUP, table, Svg("<svg></svg>")])
    assert "<img" not in html
    assert html.count("&lt;img") == 6
    assert '<td class="number">1,200</td><td class="number">0.5000</td>' in html
    assert "<svg></svg>" in html


node_strategy = st.sampled_from(
    ["supplier:A", "buyer:D", "buyer:B", "buyer:" + "서울 " * 30, "keyword:k", "a:b", "a:c"]
)


@deterministic
@given(st.lists(st.lists(node_strategy, min_size=2, max_size=6), max_size=12), st.floats(-1, 1), st.text())
def test_nodes_never_overlap_or_exceed_the_viewport_for_any_paths(walks, weight, reason):
    paths = [make_path(walk, ["sells_to"] * (len(walk) - 1), [weight] * (len(walk) - 1)) for walk in walks]
    root = render_and_parse(make_row(*paths, reason=reason))
    boxes = list(iterate_boxes(root))
    assert {name for name, *_ in boxes} == {node.split(":")[1] for walk in walks for node in walk} | {"A", "D"}
    for _, left, top, right, bottom in boxes:
        assert 0 < left < right < float(root.get("width"))
        assert 0 < top < bottom < float(root.get("height"))
    for (_, left, top, right, bottom), (_, left2, top2, right2, bottom2) in combinations(boxes, 2):
        assert right < left2 or right2 < left or bottom < top2 or bottom2 < top
