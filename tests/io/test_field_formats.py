"""The file formats of Amazon M2, KGAT and RecBole."""

import polars as pl
import pytest

from whynext.errors import InputError
from whynext.io.readers.events import read_catalog, read_events
from whynext.io.readers.interactions import read_ground_truth, read_interactions, read_triples

M2_SESSIONS_CSV = "prev_items,next_item,locale\n\"['A' '007'\n 'A']\",B,UK\n['C'],D,DE\n[],,UK\n"
M2_PRODUCTS_CSV = (
    "id,locale,title,price,brand,color,desc\nA,UK,Mug,40000000.07,Acme,red,Big\nA,DE,Tasse,3.5,,,\nB,UK,Tea,2.5,,,\n"
)


def get_session_items(result):
    return result.frame.group_by("session", maintain_order=True).agg("item")["item"].to_list()


def test_m2_sessions_are_parsed_from_space_separated_lists(write_file):
    result = read_events(write_file(M2_SESSIONS_CSV), locale="uk")
    assert get_session_items(result) == [["A", "007", "A", "B"]]
    assert result.frame.columns == ["session", "item"]
    assert result.get_dropped_rows().select("row", "cause", "prev_items").rows() == [
        (4, "another locale", "['C']"),
        (5, "no item", "[]"),
    ]
    assert get_session_items(read_events(write_file(M2_SESSIONS_CSV), locale="all")) == [
        ["A", "007", "A", "B"],
        ["C", "D"],
    ]


def test_m2_session_ids_are_independent_of_format_and_distinct_across_files(write_file):
    table = pl.DataFrame({"prev_items": [["A", "B"]], "locale": ["UK"]})
    assert read_events(table).frame.equals(read_events(write_file('prev_items\n"[""A"", ""B""]"\n')).frame)
    assert get_session_items(read_events([table, write_file("prev_items\n['A' 'C']\n")])) == [["A", "B"], ["A", "C"]]


@pytest.mark.parametrize(("read", "text"), [(read_events, M2_SESSIONS_CSV), (read_catalog, M2_PRODUCTS_CSV)])
@pytest.mark.parametrize("locale", [None, "JP"])
def test_m2_file_with_several_locales_requires_a_valid_locale(write_file, read, text, locale):
    with pytest.raises(InputError, match=r"'DE', 'UK'.*--locale DE"):
        read(write_file(text), locale=locale)


def test_browser_locale_column_does_not_require_the_locale_option(write_file):
    assert read_events(write_file("session,item,locale\ns,a,en-GB\nt,b,de-DE\n")).frame.height == 2


def test_m2_products_are_filtered_by_locale_and_mapped_to_catalog_fields(write_file):
    frame = read_catalog(write_file(M2_PRODUCTS_CSV), locale="UK").frame
    assert frame.select("item", "title", "description", "specifications", "attribute:price").rows() == [
        ("A", "Mug", "Big", "color: red", None),
        ("B", "Tea", None, None, "2.5"),
    ]


def test_kgat_item_lists_and_triples_are_accepted_only_by_their_own_readers(write_file):
    lists_path = write_file("0 5 6 7 \r\n\r\n1\r\n2 5\r\n", "train.txt")
    expected_pairs = [("0", "5"), ("0", "6"), ("0", "7"), ("2", "5")]
    assert read_ground_truth(lists_path).frame.rows() == read_interactions(lists_path).frame.rows() == expected_pairs
    assert read_interactions(lists_path).get_dropped_rows().drop("file").rows() == [(3, "no item", "1")]
    triples_path = write_file("5 0 9\n5 1 8\n", "kg_final.txt")
    assert read_triples(triples_path).frame.rows() == [("5", "0", "9"), ("5", "1", "8")]
    with pytest.raises(InputError, match=r"Line 1 .* not a triple"):
        read_triples(lists_path)
    with pytest.raises(InputError, match=r"no header.*--triples"):
        read_interactions(triples_path)
    with pytest.raises(InputError, match="no header"):
        read_events(lists_path)


def test_recbole_format_is_detected_from_the_header(write_file):
    path = write_file('item_id:token\tmovie_title:token_seq\n1\t"Up\n2\tDown", again\n', "films.txt")
    assert read_catalog(path).frame["title"].to_list() == ['"Up', 'Down", again']
