from datetime import date

import pytest

from whynext.errors import InputError
from whynext.io.readers.invoices import read_invoices


def test_identical_lines_are_kept_and_credit_notes_are_dropped(write_file):
    text = "supplier,buyer,amount,qty,Buyer City\na,b,5,1,Ames\na,b,5,1,Ames\na,c,(5),1,\na,d,5,-1,\na,e,,,\n"
    read_result = read_invoices(write_file(text), attributes=["buyer_city"])
    assert read_result.frame.columns == ["supplier", "buyer", "amount", "attribute:buyer_city"]
    assert read_result.frame.rows() == [("a", "b", 5, "Ames"), ("a", "b", 5, "Ames"), ("a", "e", None, None)]
    assert (read_result.read_row_count, read_result.dropped_counts) == (5, {"return or credit note": 2})
    with pytest.raises(InputError, match=r"no column 'region'.*--attribute"):
        read_invoices(write_file(text), attributes=["region"])


def test_all_negative_amounts_require_disabling_the_amount_column(write_file):
    path = write_file("supplier,buyer,amount\na,b,-5\n")
    with pytest.raises(InputError, match="--column amount="):
        read_invoices(path)
    assert read_invoices(path, columns={"amount": ""}).frame.rows() == [("a", "b")]


def test_id_columns_identify_companies_and_name_columns_are_kept(write_file):
    path = write_file("Supplier Name,supplier_id,customer,Customer No,depot\nAcme,01,Zed,02,North\n")
    expected = {"supplier": "01", "buyer": "02", "supplier_name": "Acme", "buyer_name": "Zed"}
    assert read_invoices(path).frame.to_dicts() == [expected]
    assert "buyer_name" not in read_invoices(path, columns={"buyer": "depot"}).frame.columns


def test_ambiguous_dates_and_columns_are_ignored_and_reported(write_file):
    read_result = read_invoices(
        write_file("supplier,buyer,date,total,value\na,b,01/02/2024,1,2\na,c,2024-03-04,-1,-2\n")
    )
    assert read_result.frame.rows() == [("a", "b")]
    assert "'01/02/2024'" in read_result.messages[0]
    assert "--column amount=NAME" in read_result.messages[1]


def test_company_named_total_is_distinguished_from_a_total_row(write_file):
    assert read_invoices(write_file("supplier,buyer\nTotal,1\nTotal,2\n")).frame.height == 2
    assert read_invoices(write_file("supplier,buyer\na,b\nTotal,c\n")).frame.height == 2
    assert read_invoices(write_file("supplier,buyer\n1,2\nTotal,2\n")).dropped_counts == {"totals row": 1}


def test_headers_and_date_format_are_detected_per_file(write_file):
    day_first_path = write_file("supplier,buyer,date\na,b,01/02/2024\na,b,13/02/2024\n", "uk.csv")
    month_first_path = write_file("Date\tCustomer\tVendor\n01/02/2024\tb\ta\n02/13/2024\tb\ta\n", "us.tsv")
    dates = read_invoices([day_first_path, month_first_path]).frame["date"].to_list()
    assert dates == [date(2024, 2, 1), date(2024, 2, 13), date(2024, 1, 2), date(2024, 2, 13)]
