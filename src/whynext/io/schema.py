"""Defines the fields of each input table, and the header aliases that identify their columns."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Literal

from whynext.errors import InputError

_MAX_HEADER_LENGTH = 200
_BRACKETED_TEXT = re.compile(r"\(.*?\)|\[.*?\]")
_RECBOLE_TYPE_OR_PUNCTUATION = re.compile(r":(token|float)(_seq)?\s*$|[\W_]")


@dataclass(frozen=True)
class FieldSpec:
    """A field of an input table. The CLI calls it a role, as in `--column ROLE=NAME`."""

    name: str
    headers: str
    """Normalized header aliases, separated by spaces. ">" separates tiers, in order of decreasing priority.

    Two headers that match in the same tier are ambiguous.
    """
    value_type: Literal["id", "text", "number", "time", "sign"] = "id"
    """Selects the parser. A "sign" column only classifies rows, as returns for example, and is not in the output."""
    is_required: bool = False
    option_name: str | None = None
    """The `--column` key for this table alone, if another table of the same fit has a field of the same `name`.

    It takes precedence over `name`. The header given for `name` is the main table's, so this table may lack it.
    """
    by_header_only: bool = False
    """Whether `--column` is unavailable for this field, so that errors advise renaming the header instead."""

    @cached_property
    def alias_tiers(self) -> list[set[str]]:
        return [set(tier.split()) for tier in self.headers.split(">")]

    def match_headers(self, headers: Sequence[str]) -> list[str]:
        """Return the `headers` in the first tier that has a match. Bracketed text, as in "Amount (GBP)", is ignored."""
        keys = {header: _compute_alias_key(header) for header in headers}
        for tier in self.alias_tiers:
            if matches := [header for header, key in keys.items() if key in tier]:
                return matches
        return []


def _combine(prefixes: str, suffixes: str) -> str:
    """Return every prefix joined to every suffix: ("a b", "x y") gives "ax ay bx by"."""
    return " ".join(prefix + suffix for prefix in prefixes.split() for suffix in suffixes.split())


# Alias lists, in the syntax of `FieldSpec.headers`.
_ID_SUFFIXES = "id no number code key ref 번호 코드"
_ITEM_TEXT_ALIASES = "itemdescription productdescription linedescription"
_DATE_ALIASES = (
    "date > invoicedate 작성일자 > orderdate transactiondate eventdate purchasedate 거래일자 주문일자 계약일자"
    " > paymentdate datepaid postingdate day 일자 날짜 거래일 주문일"
)
_TIME_ALIASES = "timestamp > datetime eventtime eventtimestamp ts 일시 주문일시 > time 시간 > createdat"
_AMOUNT_ALIASES = (
    "amount > netamount lineamount linetotal 공급가액 > totalamount invoiceamount grossamount 금액 계약금액"
    " > total value sales revenue spend 합계금액 합계"
)
_COMPANY_ALIASES = (
    "company firm business account organisation organization buyer customer client supplier vendor 회사 업체 기업"
)
_ITEM_ID_ALIASES = (
    f"itemid > productid > {_combine('item product article 상품 제품 품목', _ID_SUFFIXES)} sku skuid stockcode"
)
_ITEM_ALIASES = f"{_ITEM_ID_ALIASES} > asin movieid aid"
_TITLE_ALIASES = f"title > {_combine('item product movie', 'title name')} lineitemname 상품명 제품명 품목명 > 품명"
_USER_ALIASES = (
    f"user userid > {_combine('user customer client member visitor shopper 고객 회원', _ID_SUFFIXES)}"
    " > customer visitor 고객"
)
_INVOICE_ALIASES = f"invoice > {_combine('invoice', _ID_SUFFIXES)} 승인번호 > {_combine('order 주문', _ID_SUFFIXES)}"

# A negative value in any of these marks the row as a return.
SIGNED_FIELDS = (
    FieldSpec("amount", _AMOUNT_ALIASES, "sign"),
    FieldSpec("quantity", "quantity > qty units quantityordered lineitemquantity 수량", "sign"),
    FieldSpec("price", "price > unitprice 단가 가격", "sign"),
)

# With these headers, a status applies to the whole document. With other headers, it may apply to one line.
DOCUMENT_STATUS_FIELD = FieldSpec("status", _combine("document invoice order payment financial", "status"))
# Each may mark a credit note or a cancelled order.
DOCUMENT_FIELDS = (
    FieldSpec(
        "document",
        f"{_combine('document doc invoice transaction order record voucher entry move', 'type')} type"
        " belegart 구분 거래구분 문서구분 전표구분 주문구분",
        "sign",
    ),
    FieldSpec("status", f"{DOCUMENT_STATUS_FIELD.headers} status 상태 주문상태", "sign"),
    FieldSpec(
        "cancelled",
        _combine("cancelled canceled voided", "at on date") + " cancellationdate voiddate 취소일 취소일시",
        "sign",
    ),
)
INVOICE_NUMBER_FIELD = FieldSpec(
    "invoice",
    f"{_INVOICE_ALIASES} > {_combine('document doc', _ID_SUFFIXES)} transactionnumber transactionreference"
    " transactionid 계약번호",
)

CLICK_SESSION_FIELD = FieldSpec(
    "session", f"session sessionid > {_combine('session visit 세션', _ID_SUFFIXES)} usersession 세션"
)
RECEIPT_NUMBER_FIELD = FieldSpec("session", f"order receipt transaction {_combine('receipt', _ID_SUFFIXES)}")

EVENT_FIELDS = (
    FieldSpec(
        "session",
        f"{CLICK_SESSION_FIELD.headers} > {_INVOICE_ALIASES}"
        f" > {_combine('basket cart transaction receipt', _ID_SUFFIXES)} basket transaction",
    ),
    FieldSpec(
        "item",
        f"{_ITEM_ALIASES} > item > product article 상품 > {_TITLE_ALIASES} > {_ITEM_TEXT_ALIASES}",
        is_required=True,
    ),
    FieldSpec("user", _USER_ALIASES),
    FieldSpec("time", f"{_TIME_ALIASES} > {_DATE_ALIASES}", "time"),
    FieldSpec("date", _DATE_ALIASES, "time"),
    FieldSpec("position", "position > pos seq sequence step addtocartorder lineno linenumber 순번 순서", "number"),
    FieldSpec(
        "event",
        "event > eventtype eventname action actiontype behavior behaviortype behaviour"
        " > productaction interactiontype activitytype 이벤트 행동",
    ),
    FieldSpec(
        "title",
        f"{_TITLE_ALIASES} > {_ITEM_TEXT_ALIASES} > description > item product",
        "text",
        option_name="event_title",
    ),
    *SIGNED_FIELDS,
    *DOCUMENT_FIELDS,
)

CATALOG_FIELDS = (
    FieldSpec(
        "item",
        f"{_ITEM_ID_ALIASES} id > item > asin movieid > code product",
        is_required=True,
        option_name="catalogue_item",
    ),
    FieldSpec("title", f"{_TITLE_ALIASES} > name > item product", "text"),
    FieldSpec("brand", "brand > brandname 브랜드 > manufacturer maker vendor 제조사", "text"),
    FieldSpec(
        "category",
        "category > categories categoryname productcategory 카테고리 > producttype class genre genres department 분류",
        "text",
    ),
    FieldSpec("description", f"description > desc {_ITEM_TEXT_ALIASES} 설명 상품설명", "text"),
)


def _build_company_fields(name: str, synonyms: str, fallback_aliases: str) -> tuple[FieldSpec, ...]:
    """Return the id, name, industry code and industry name fields for one side of an invoice.

    Args:
        name: "supplier" or "buyer".
        synonyms: Other header prefixes for `name`.
        fallback_aliases: The lowest-priority aliases of the id field.
    """
    prefixes = f"{name} {synonyms}"
    registration_aliases = _combine(prefixes, "사업자등록번호 등록번호")
    id_aliases = f"{_combine(name, _ID_SUFFIXES)} > {_combine(synonyms, _ID_SUFFIXES)} {registration_aliases}"
    name_aliases = f"{name}name > {_combine(prefixes, 'name 명 상호')}"
    code_aliases = _combine(prefixes, "industrycode ksic naics sic nace 업종코드")
    sector_aliases = _combine(prefixes, "industry sector 업종")
    return (
        FieldSpec(name, f"{id_aliases} > {name} > {synonyms} > {name_aliases} > {fallback_aliases}", is_required=True),
        FieldSpec(f"{name}_name", f"{name_aliases} > {name} > {synonyms}", "text"),
        FieldSpec(f"{name}_industry", f"{name}industry > {code_aliases} > {sector_aliases}"),
        FieldSpec(f"{name}_industry_name", _combine(prefixes, "industryname industrydescription 업종명"), "text"),
    )


INVOICE_FIELDS = (
    *_build_company_fields("supplier", "vendor seller 공급자 공급업체 판매자", "payee 업체명"),
    *_build_company_fields("buyer", "customer client purchaser 공급받는자 구매자 수요기관", "payer entity"),
    # Keywords are extracted from this field, so item names have priority over item codes.
    FieldSpec(
        "item",
        f"itemname productname 품목명 상품명 > {_ITEM_TEXT_ALIASES} > item > product 품명 품목 > description"
        f" > expensetype > {_ITEM_ALIASES}",
        "text",
    ),
    FieldSpec("date", f"{_DATE_ALIASES} > {_TIME_ALIASES}", "time"),
    INVOICE_NUMBER_FIELD,
    FieldSpec("amount", _AMOUNT_ALIASES, "number"),
    *SIGNED_FIELDS[1:],
    *DOCUMENT_FIELDS,
)
_COMPANY_ID_ALIASES = f"id {_combine(_COMPANY_ALIASES, _ID_SUFFIXES)} 사업자등록번호"
_COMPANY_NAME_ALIASES = (
    f"name {_combine(_COMPANY_ALIASES, 'name 명')} 상호 상호명 > displayname legalname > {_COMPANY_ALIASES}"
)
COMPANY_FIELDS = (
    FieldSpec("company", f"{_COMPANY_ID_ALIASES} > {_COMPANY_ALIASES} > {_COMPANY_NAME_ALIASES}", is_required=True),
    FieldSpec("company_name", _COMPANY_NAME_ALIASES, "text"),
    FieldSpec(
        "company_industry",
        f"industrycode 업종코드 > {_combine('ksic naics sic nace', 'code')} ksic naics sic nace"
        f" > industry sector 업종 > {_combine(_COMPANY_ALIASES, 'industry industrycode sector')}",
    ),
)
CODE_FIELDS = (
    FieldSpec(
        "code",
        f"code > industrycode 코드 업종코드 > {_combine('ksic naics sic nace', 'code')} ksic naics",
        is_required=True,
    ),
    FieldSpec(
        "code_name",
        "name > title naicstitle industryname > nameen > nameko 항목명 업종명 > description",
        "text",
        is_required=True,
    ),
    FieldSpec("revision", "revision version edition 차수"),
)
WORD_FIELDS = (FieldSpec("word", "word keyword 단어", "text", is_required=True), FieldSpec("keep", "keep > verdict"))
MERGE_FIELDS = (
    FieldSpec("id", "id", is_required=True),
    FieldSpec("same_as", "sameas", is_required=True),
    FieldSpec("merge", "merge"),
)
ID_LIST_FIELDS = (
    FieldSpec(
        "id", f"{_ITEM_ALIASES} {_COMPANY_ID_ALIASES} target > item product {_TITLE_ALIASES} {_COMPANY_NAME_ALIASES}"
    ),
    FieldSpec("stock", "stock instock available availability onhand inventory 재고 재고수량 > quantity qty 수량"),
)

INTERACTION_FIELDS = (
    FieldSpec("user", _USER_ALIASES, is_required=True),
    FieldSpec("item", f"{_ITEM_ALIASES} > item > product", is_required=True),
)
TRIPLE_FIELDS = (
    FieldSpec("head", "head headid > h subject source", is_required=True),
    FieldSpec("relation", "relation relationid > r rel predicate", is_required=True),
    FieldSpec("tail", "tail tailid > t object target", is_required=True),
)
LINK_FIELDS = (
    FieldSpec("item", f"{_ITEM_ALIASES} > item > product", is_required=True, option_name="link_item"),
    FieldSpec("entity", "entity entityid > node nodeid freebaseid", is_required=True),
)
GROUND_TRUTH_FIELDS: tuple[FieldSpec, ...] = tuple(
    FieldSpec(name, name, is_required=True, by_header_only=True) for name in ("query", "target")
)
_LABEL_FIELD = FieldSpec("label", "label > answer verdict plausible accepted", is_required=True)
LABEL_FIELDS = tuple(replace(field, by_header_only=True) for field in (*TRIPLE_FIELDS, _LABEL_FIELD))
AUDIT_ANSWER_FIELDS = (FieldSpec("code", "code", is_required=True, by_header_only=True), FieldSpec("answer", "answer"))

_FIELDS_BY_JOB: dict[str, tuple[FieldSpec, ...]] = {
    "sessions": EVENT_FIELDS + CATALOG_FIELDS,
    "prospects": INVOICE_FIELDS + COMPANY_FIELDS + CODE_FIELDS + WORD_FIELDS,
    "graph": INTERACTION_FIELDS + TRIPLE_FIELDS + LINK_FIELDS,
}


def validate_field_names(columns: Mapping[str, object] | None, job: str | None) -> None:
    """Raise `InputError` if a key of `columns` is not a field of `job`, or of any job if `job` is None."""
    fields = _FIELDS_BY_JOB[job] if job else sum(_FIELDS_BY_JOB.values(), GROUND_TRUTH_FIELDS)
    valid_names = dict.fromkeys(name for field in fields for name in (field.name, field.option_name) if name)
    for name in columns or {}:
        if name not in valid_names:
            raise InputError(
                f"{name!r} is not a column role in {job or 'any job'}. Use one of: {', '.join(valid_names)}."
            )


def normalize_header(header: str) -> str:
    """Return `header` casefolded, with "#" as "no", and without spaces, punctuation or a RecBole type suffix."""
    normalized = unicodedata.normalize("NFKC", header).casefold().replace("#", "no")
    return _RECBOLE_TYPE_OR_PUNCTUATION.sub("", normalized)


@lru_cache(maxsize=1 << 15)
def _compute_alias_key(header: str) -> str:
    return normalize_header(_BRACKETED_TEXT.sub("", header[:_MAX_HEADER_LENGTH]))


def find_header_by_name(name: str, headers: Sequence[str]) -> str | None:
    """Return the header that equals `name`, else the only one that equals it after normalization, else None."""
    if name in headers:
        return name
    normalized_name = normalize_header(name)
    if not normalized_name:
        return None
    matches = [header for header in headers if normalize_header(header) == normalized_name]
    return matches[0] if len(matches) == 1 else None
