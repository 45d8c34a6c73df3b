import csv
import json

import networkx
import polars as pl
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from whynext.data.vocabulary import Vocabulary
from whynext.graph.store import Graph


def create_two_node_graph(name):
    graph = Graph({"item": Vocabulary(pl.Series(["007", "7"]), pl.Series([name, "mug"]))})
    graph.add_edges("item", pl.DataFrame({"relation": [name], "head": [0], "tail": [1], "origin": ["x"]}), "item")
    return graph


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.text(st.characters(codec="utf-8", exclude_categories=["Cc", "Cn"]) | st.sampled_from("<>&\"'\r\n"), min_size=1)
)
def test_graphml_round_trips_any_name(tmp_path, name):
    create_two_node_graph(name).export(tmp_path / "g.graphml")
    imported_graph = networkx.read_graphml(tmp_path / "g.graphml")
    assert imported_graph.nodes["n0"] == {"type": "item", "own_id": "007", "name": name}
    assert imported_graph.edges["n0", "n1"] == {"relation": name, "score": 1.0, "origin": "x", "support": 1}


def read_csv_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_graphml_keeps_text_with_control_characters_as_json(tmp_path):
    name = "a\x00\x1b\uffff"
    create_two_node_graph(name).export(tmp_path / "g.graphml")
    graph = networkx.read_graphml(tmp_path / "g.graphml")
    assert graph.nodes["n0"]["name"] == "a" + "\ufffd" * 3
    assert json.loads(graph.nodes["n0"]["name_json"]) == name
    assert json.loads(graph.edges["n0", "n1"]["relation_json"]) == name
    assert "name_json" not in graph.nodes["n1"]


def test_csv_has_neo4j_headers_and_no_byte_order_mark(tmp_path):
    edge_path, node_path = create_two_node_graph("한").export(tmp_path / "g.csv")
    assert node_path.read_bytes().startswith(b"key:ID,:LABEL,id:string,name:string,aliases:string\n0,item,007,")
    assert edge_path.read_bytes().startswith(b":TYPE,:START_ID,:END_ID,score:double,origin:string,support:long\n")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text(st.characters(codec="utf-8") | st.sampled_from('=+-@\t\r\n,"\\ \ufeff'), min_size=1))
@example("@Home Bakery")
@example('=한,"a"')
@example("\r\n-first line\nsecond line\r")
def test_csv_and_parquet_preserve_exact_values(tmp_path, text):
    graph = Graph({"item": Vocabulary(pl.Series([text]), pl.Series([text]))})
    graph.add_edges("item", pl.DataFrame({"relation": [text], "head": [0], "tail": [0], "origin": [text]}), "item")
    graph.add_aliases("item", pl.DataFrame({"row": [0], "alias": [text], "support": [1]}))
    (edge,), (node,) = map(read_csv_rows, graph.export(tmp_path / "g.csv"))
    assert [node["id:string"], node["name:string"], node["aliases:string"]] == [text] * 3
    assert [edge[":TYPE"], edge["origin:string"]] == [text] * 2
    _, node_path = graph.export(tmp_path / "g.parquet")
    assert pl.read_parquet(node_path).select("id", "name", "aliases").row(0) == (text,) * 3


def test_type_and_aliases_that_contain_a_separator_are_kept_as_json(tmp_path):
    graph = Graph({"size;color": Vocabulary(pl.Series(["a", "b"]), pl.Series(["a", "b"]))})
    aliases = pl.DataFrame({"row": [0, 0, 1, 1], "alias": ["x | y", "z", "x", "y"], "support": 1})
    graph.add_aliases("size;color", aliases)
    ambiguous_node, unambiguous_node = read_csv_rows(graph.export(tmp_path / "g.csv")[1])
    assert ambiguous_node[":LABEL"] == "size_color"
    assert json.loads(ambiguous_node["type_json:string"]) == "size;color"
    assert json.loads(ambiguous_node["aliases_json:string"]) == ["x | y", "z"]
    assert unambiguous_node["aliases:string"] == "x | y"
    assert unambiguous_node["aliases_json:string"] == ""


@pytest.mark.parametrize("model_name", ["rigrec", "kgat"])
def test_every_format_contains_all_nodes_and_edges(run, fitted, model_name):
    graph = fitted(model_name).graph
    fitted(model_name).save("m")
    for extension in ("parquet", "graphml", "csv"):
        run("graph", "export", "m", "--out", f"g.{extension}")
    assert_frame_equal(pl.read_parquet("g.parquet"), graph.edges)
    assert_frame_equal(pl.read_parquet("g.nodes.parquet").drop("aliases"), graph.nodes)
    imported_graph = networkx.read_graphml("g.graphml", force_multigraph=True)
    expected_counts = (graph.node_count, len(graph.edges))
    assert (len(imported_graph.nodes), len(imported_graph.edges)) == expected_counts
    assert (len(pl.read_csv("g.nodes.csv")), len(pl.read_csv("g.csv"))) == expected_counts
    assert ".graphml" in run("graph", "export", "m", "--out", "g.xlsx", status=2).err
