from datetime import date, datetime, time

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from whynext.errors import InputError
from whynext.io.readers.events import read_catalog, read_events
from whynext.io.readers.id_lists import open_id_lists, select_ids
from whynext.io.readers.intentions import read_annotations
from whynext.io.sessionization import sessionize_events


def get_items_by_session(read_result):
    return dict(read_result.frame.group_by("session", maintain_order=True).agg("item").rows())


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.tuples(st.sampled_from("zab"), st.integers(0, 12)), min_size=1, max_size=20))
def test_sessions_are_in_first_occurrence_order_and_events_in_position_then_file_order(events):
    rows = [(session, str(index), str(position)) for index, (session, position) in enumerate(events)]
    session_ids = [session for session, _ in events]
    expected = sorted(rows, key=lambda row: (session_ids.index(row[0]), int(row[2])))
    frame = pl.DataFrame(rows, schema=["session", "item", "position"], orient="row")
    assert read_events(frame).frame.rows() == [row[:2] for row in expected]


@pytest.mark.parametrize(
    ("text", "expected_order"),
    [
        ("session,item\ns,c\ns,a\ns,b", "cab"),
        ("session,item,time\ns,c,100\ns,a,9\ns,b,20", "abc"),
        ("session,item,time\ns,b,2024-01-02\ns,c,\ns,a,2024-01-01", "abc"),
        ("session,item,time,position\ns,b,2024-01-01,2\ns,a,2024-01-02,1", "ab"),
        ("session,item,time,position\ns,c,2024-01-03,1\ns,a,2024-01-01,4\ns,b,2024-01-02,1", "abc"),
        ("session,item,date,time\ns,c,2024-01-02,00:10\ns,b,2024-01-01,23:50\ns,a,2024-01-01,9:00", "abc"),
    ],
)
def test_events_are_ordered_by_position_or_time(write_file, text, expected_order):
    assert get_items_by_session(read_events(write_file(text))) == {"s": list(expected_order)}


def test_date_and_time_columns_are_combined_in_frames_and_excel_files(tmp_path):
    frame = pl.DataFrame({"session": ["s"], "item": ["a"], "date": [date(2024, 1, 2)], "time": [time(9, 30)]})
    frame.write_excel(tmp_path / "a.xlsx")
    assert read_events([frame, tmp_path / "a.xlsx"]).frame["time"].to_list() == [datetime(2024, 1, 2, 9, 30)] * 2


def test_order_export_is_read_without_credit_notes_or_blank_items(write_file):
    text = (
        "InvoiceNo,StockCode,Description,Quantity,CustomerID\n1,A,Red  mug,2,\nC2,A,Red mug,-2,9\n3,,Post,1,9\n3,B,,1,9"
    )
    read_result = read_events(write_file(text))
    assert read_result.frame.columns == ["session", "item", "title", "user"]
    assert read_result.frame.rows() == [("1", "A", "Red mug", None), ("3", "B", None, "9")]
    assert read_result.dropped_counts == {"no item": 1, "return or credit note": 1}
    assert read_result.summarize()[0] == "Read 4 rows and used 2."


def test_cart_removal_events_are_dropped(write_file):
    read_result = read_events(write_file("session,item,event_type\ns,a,view\ns,b,remove_from_cart\ns,c,\n"))
    assert get_items_by_session(read_result) == {"s": ["a", "c"]}
    assert read_result.dropped_counts == {"return, cancellation or removal": 1}


def test_log_without_session_ids_is_sessionized_by_user(write_file):
    clicks = "u,b,2024-01-01 09:30\nv,x,2024-01-01 09:10\nu,a,2024-01-01 09:00\nu,c,2024-01-01 10:01\nu,d,\n"
    read_result = read_events(write_file("user,item,time\n" + clicks))
    assert get_items_by_session(read_result) == {
        "u@2024-01-01T09:00:00": ["a", "b"],
        "v@2024-01-01T09:10:00": ["x"],
        "u@2024-01-01T10:01:00": ["c", "d"],
    }
    assert "30 idle minutes" in read_result.messages[0]
    daily_result = read_events(write_file("user,item,date\nu,a,2024-01-01\nu,b,2024-01-02\nu,c,2024-01-01\n"))
    assert get_items_by_session(daily_result) == {"u@2024-01-01": ["a", "c"], "u@2024-01-02": ["b"]}
    assert get_items_by_session(read_events(write_file("user,item\nu,a\nv,b\nu,c\n"))) == {"u": ["a", "c"], "v": ["b"]}
    with pytest.raises(InputError, match="--column session=NAME"):
        read_events(write_file("who,item\nu,a\n"))


def test_per_user_session_numbers_are_qualified_with_the_user_id(write_file):
    path = write_file("user,session,item\nu,1,a\nv,1,b\nw,1,c\n")
    assert list(get_items_by_session(read_events(path))) == ["u/1", "v/1", "w/1"]
    assert list(get_items_by_session(read_events(path, columns={"user": ""}))) == ["1"]


def test_deferred_sessionization_matches_immediate_sessionization(write_file):
    files = [
        write_file(f"user,item,time,position\nu,{index},2024-01-01 09:0{index},{index}\n", f"{index}.csv")
        for index in (2, 1)
    ]
    unsessionized = read_events(files, by_source=True, sessionize=False).frame
    assert unsessionized.select("item", "position", "source").rows() == [("2", 2, 0), ("1", 1, 1)]
    assert sessionize_events(unsessionized)[0].drop("source", "is_order").equals(read_events(files).frame)


def test_catalog_has_one_row_per_item_with_descriptive_columns_as_specifications(write_file):
    text = (
        "SKU,Product Name,Colour,photo,supplier_id,price,mainMaterial\n"
        "1,Tea &amp; cake,red,https://shop.example/1.png,77,3,oak\n2,Mug,,,78,4,\n1,Again,,,,,\nTotal,,,,,7,\n"
    )
    read_result = read_catalog(write_file(text), columns={"item": "StockCode", "session": "InvoiceNo"})
    assert read_result.frame["attribute:Colour"].to_list() == ["red", None]
    assert read_result.frame.columns[:6] == ["item", "title", "brand", "category", "description", "specifications"]
    assert read_result.frame[:, :6].rows() == [
        ("1", "Tea & cake", None, None, None, "colour: red; main material: oak"),
        ("2", "Mug", None, None, None, None),
    ]
    assert read_result.dropped_counts == {"totals row": 1, "item listed before": 1}


def test_catalog_accepts_a_custom_item_column_and_no_text_columns(write_file):
    path = write_file("ref\n007\n")
    with pytest.raises(InputError, match="--column catalogue_item=NAME"):
        read_catalog(path)
    frame = read_catalog(path, columns={"item": "sku", "catalogue_item": "ref"}).frame
    assert frame.rows() == [("007", *[None] * 5)]
    assert set(frame.dtypes) == {pl.String}


def test_id_list_ignores_a_trailing_total_row_and_sold_out_rows(write_file):
    path = write_file("sku,stock\na,2\nb,0\nTotal,2\n")
    [table] = open_id_lists(path)
    assert select_ids(table, lambda ids: ids.is_in(["a", "b"]).to_numpy(), in_stock=True).to_list() == ["a", None, None]


def test_annotations_are_normalized_and_invalid_lines_are_reported(write_file):
    valid_line = '{"session_id": 7, "item_ids": [1.0, "007"], "intentions": [{"text": " go camping "}]}\n\n'
    (annotation,) = read_annotations(write_file(valid_line, encoding="utf-8-sig"))
    assert annotation.model_dump() == {
        "session_id": "7",
        "item_ids": ["1", "007"],
        "intentions": [{"text": "go camping", "concepts": []}],
    }
    for invalid_line, reason in [("{", "Invalid JSON"), ('{"session_id": 1, "intentions": [{}]}', "intentions.0.text")]:
        with pytest.raises(InputError, match=f"Line 3 .*{reason}"):
            read_annotations(write_file(valid_line + invalid_line))
