"""Parsing of event types, and detection of non-sale documents."""

import polars as pl
import pytest

from whynext.io.parsing.event_types import REVERSAL, parse_event_types
from whynext.io.readers.events import read_events
from whynext.io.readers.invoices import read_invoices


@pytest.mark.parametrize(
    ("expected_type", "event_names"),
    [
        ("view", "view,view_item,Product Viewed,Viewed Product,ViewContent,detail,pv,clicks,page_view,상품조회"),
        ("cart", "cart,add_to_cart,AddToCart,Product Added,product_added_to_cart,carts,Add to Basket,장바구니 담기"),
        ("purchase", "purchase,buy,transaction,orders,Order Completed,Placed Order,checkout_completed,구매"),
        (REVERSAL, "remove_from_cart,Product Removed,refund,Order Cancelled,returned,Product Returned,반품"),
        (None, "search,fav,add_to_wishlist,review,returning visitor,add_payment_info,2"),
    ],
)
def test_event_names_map_to_event_types(expected_type, event_names):
    names = event_names.split(",")
    actual = dict(zip(names, parse_event_types(pl.Series(names)), strict=True))
    assert actual == dict.fromkeys(names, expected_type)


def test_non_item_events_are_dropped_and_unknown_event_types_are_reported(write_file):
    text = "session,item,event_name\ns,,search\ns,,page_view\ns,a,view_item\ns,b,fav\ns,a,add_to_cart\ns,,purchase\n"
    read_result = read_events(write_file(text))
    assert read_result.frame["event"].to_list() == ["view", None, "cart"]
    assert read_result.dropped_counts == {"about no product, as a search or a page view is": 2, "no item": 1}
    assert "'fav'" in read_result.messages[0]
    assert "search" not in read_result.messages[0]


def test_type_column_is_the_event_type_only_if_it_has_event_names(write_file):
    assert read_events(write_file("session,aid,type\n1,5,clicks\n1,5,orders\n")).frame["event"].to_list() == [
        "view",
        "purchase",
    ]
    assert "event" not in read_events(write_file("session,item,type\n1,5,mug\n")).frame.columns


def test_sparse_order_number_column_is_not_the_session_id(write_file):
    read_result = read_events(
        write_file("visitorid,event,itemid,transactionid\nu,view,a,\nu,addtocart,a,\nu,transaction,a,7\n")
    )
    assert read_result.frame["session"].to_list() == ["u"] * 3


@pytest.mark.parametrize(
    ("header", "values", "expected_buyers"),
    [
        ("Document Type", "Invoice,Credit Note,Invoice", "ac"),
        ("Type", "INV,Credit,ACCRECCREDIT", "a"),
        ("Type", "Cash,Credit,Cash", "abc"),
        ("Status", "paid,Voided,partially refunded", "ac"),
        ("InvoiceNo", "536365,C536379,536380", "ac"),
        ("InvoiceNo", "INV-01,CN-01,INV-02", "ac"),
        ("InvoiceNo", "A100,C100,A101", "abc"),
        ("InvoiceNo", "4471,C100,SO/12", "abc"),
        ("InvoiceNo", "C1,C2,C3", "abc"),
    ],
)
def test_credit_notes_and_cancellations_without_a_minus_sign_are_dropped(header, values, expected_buyers):
    invoices = pl.DataFrame({"supplier": "s", "buyer": list("abc"), "item": list("abc"), header: values.split(",")})
    assert "".join(read_invoices(invoices).frame["buyer"]) == expected_buyers
    assert "".join(read_events(invoices.rename({"supplier": "session"})).frame["item"]) == expected_buyers
    assert read_invoices(invoices, columns={"document": "", "status": ""}).frame.height == 3


@pytest.mark.parametrize(
    ("statuses", "expected_items"), [("paid,,refunded,,,", "abef"), ("paid,,refunded,paid,,", "abdef")]
)
def test_status_on_the_first_line_applies_to_all_lines_of_the_order(statuses, expected_items):
    invoices = pl.DataFrame(
        {"item": list("abcdef"), "InvoiceNo": list("112233"), "Financial Status": statuses.split(",")}
    )
    assert (
        "".join(read_invoices(invoices.with_columns(supplier=pl.lit("s"), buyer="item")).frame["buyer"])
        == expected_items
    )
    assert "".join(read_events(invoices.rename({"InvoiceNo": "session"})).frame["item"]) == expected_items


@pytest.mark.parametrize(
    ("header", "value", "reason"),
    [
        ("status", "wc-cancelled", "cancelled or void"),
        ("status", "Deleted", "cancelled or void"),
        ("status", "wc-refunded", "return or credit note"),
        ("status", "wc-failed", "draft or failed"),
        ("status", "Draft", "draft or failed"),
        ("Cancelled at", "2025-03-02 10:00:00 +0100", "cancelled or void"),
        ("Cancelled at", "0000-00-00 00:00:00", None),
        ("Cancelled at", "1900-01-01", None),
        ("type", "Draft", None),
    ],
)
def test_non_sale_orders_are_dropped_with_a_reason(header, value, reason):
    orders = pl.DataFrame({"order_id": list("1122"), "item": list("abac"), header: [None, None, value, None]})
    assert read_events(orders).dropped_counts == ({reason: 2} if reason else {})
