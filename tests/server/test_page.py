"""Walks through the page in Chromium. CHROMIUM names the program where it is not on the PATH."""

import os
import re

import polars as pl
import pytest
from playwright.sync_api import expect, sync_playwright

MARKUP, KOREAN = "<img src=x onerror=alert(1)>", "라떼 유리잔"
expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser(find_program):
    program = find_program(os.environ.get("CHROMIUM", "chromium"))
    with sync_playwright() as playwright:
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=program, args=[only_loopback, "--no-proxy-server"])


@pytest.fixture
def visit(browser, app, start_server):
    """Opens a model's page. Afterwards nothing may have failed, broken the security policy or left the server."""
    page, faults = browser.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog.message))
    page.on("console", lambda line: line.type == "error" and "Failed to load" not in line.text and faults.append(line))
    page.on("request", lambda request: re.match(r"(blob:)?http://127\.0\.0\.1:", request.url) or faults.append(request))

    def start(name, view="", *, anonymous=False):
        application = app(name)
        page.token = application.state.service.access.generated_token
        if not anonymous:
            view += f"{'&' if view else '#'}token={page.token}"
        answer = page.goto(f"http://127.0.0.1:{start_server(application)}/{view}")
        assert "default-src 'none'" in answer.headers["content-security-policy"]
        return page

    yield start
    page.close()
    assert not faults


def choose(page, label, text):
    page.get_by_role("combobox", name=label).fill(text)
    page.keyboard.press("Enter")


def names(page):
    return page.locator(".results summary strong")


def expect_picture(page):
    expect(page.locator("figure img")).to_be_visible()
    page.locator("figure img").evaluate("image => image.decode()")


def test_prospects_view_searches_filters_explains_and_downloads(visit, fitted):
    page, model = visit("prospects"), fitted("prospects")
    choose(page, "Find a supplier", "alder dai")
    expect(names(page)).to_have_text(model.recommend("Alder Dairy", 20)["name"].to_list())

    page.get_by_label("Filter by").select_option("region")
    page.get_by_label("Value").fill("North")
    page.keyboard.press("Enter")
    northern = model.recommend("Alder Dairy", 20, where="region=North")
    expect(names(page)).to_have_text(northern["name"].to_list())
    expect(page.locator(".reason").first).to_have_text(northern["reason"][0])
    expect(page.get_by_label("Value")).to_be_focused()

    for key in ("Tab", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect_picture(page)
    page.reload()
    expect_picture(page)
    expect(page.get_by_role("rowheader", name="Score", exact=True)).to_be_visible()

    with page.expect_download() as download:
        page.get_by_role("button", name="Download spreadsheet").click()
    assert pl.read_excel(download.value.path().read_bytes())["name"].equals(northern["name"])

    page.get_by_role("link", name="Explore it in the graph").click()
    expect(page.locator(".drawing canvas").first).to_be_visible()
    page.locator(".relation", has_text="Region").get_by_role("link", name="North").first.press("Enter")
    expect(page.get_by_role("heading", level=2)).to_contain_text("North")
    page.go_back()
    expect(page.get_by_role("heading", level=2)).to_contain_text(northern["name"][0])

    page.get_by_role("link", name="Model").click()
    expect(page.get_by_role("row", name="This model")).to_contain_text("%")
    expect(page.get_by_text("Read 864 rows")).to_be_visible()


def test_basket_view_fits_a_narrow_screen_and_escapes_names(visit, fitted):
    page = visit("sessions", anonymous=True)
    page.set_viewport_size({"width": 360, "height": 740})
    expect(page.get_by_text("The basket is empty")).to_be_visible()
    basket = page.get_by_role("list", name="In the basket")
    for typed, name in (("espresso mach", "Espresso machine"), ("유리", KOREAN)):
        choose(page, "Add a product", typed)
        expect(basket).to_contain_text(name)
    likely = fitted("sessions").intentions.session(items=["P049", "P054"])["intention"].to_list()
    expect(page.locator(".intention h3")).to_have_text(likely)

    page.get_by_role("button", name=f"Remove {KOREAN}").click()
    expect(basket).not_to_contain_text(KOREAN)
    names(page).get_by_text(MARKUP).click()
    expect_picture(page)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.get_by_role("button", name=f"Add {MARKUP}").click()
    expect(basket).to_contain_text(MARKUP)

    page.get_by_label("The shopper wants to").fill("wireless mouse")
    page.keyboard.press("Enter")
    expect(page.locator(".products")).to_contain_text("Wireless mouse")

    page.get_by_role("link", name="Graph", exact=True).click()
    page.get_by_role("combobox", name="Search the graph").fill("<img")
    page.get_by_role("option", name=MARKUP).click()
    expect(page.get_by_role("heading", level=2)).to_contain_text(MARKUP)
    expect(page.locator(".drawing canvas").first).to_be_visible()
    assert page.locator("img[src=x]").count() == 0


def test_loading_empty_and_error_states(visit):
    page, held = visit("prospects", "#prospects?for=Alder+Dair"), []
    expect(page.get_by_role("alert")).to_contain_text("Did you mean 'Alder Dairy'")
    page.get_by_role("combobox", name="Find a supplier").fill("zzzz")
    expect(page.get_by_text("Nothing has that name")).to_be_visible()

    page.route("**/v1/recommend", lambda route: held.append(route), times=1)
    page.evaluate("location.hash = 'prospects?for=Alder+Dairy&where=region=North&where=region!=North'")
    expect(page.get_by_role("button", name="Remove Region is not North")).to_be_visible()
    expect(page.get_by_text("Loading…")).to_have_count(1)
    while not held:
        page.wait_for_timeout(10)
    held[0].abort()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    page.get_by_role("button", name="Try again").click()
    expect(page.get_by_text("Nothing is left to recommend")).to_be_visible()


def test_supplier_sign_in_shows_only_its_own_view(visit, tokens):
    page = visit("prospects", "#graph", anonymous=True)
    page.get_by_label("Token").fill("a-wrong-token")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("not valid")
    page.get_by_label("Token").fill(tokens["Alder Dairy"])
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="Prospects for Alder Dairy")).to_be_visible()
    expect(page.locator("nav a")).to_have_text(["Prospects"])
    assert tokens["Alder Dairy"] not in page.url
    page.evaluate("location.hash = 'prospects?for=Someone+Else'")
    expect(page.get_by_text("This is your own")).to_be_visible()
    expect(page.get_by_role("heading", name="Prospects for Alder Dairy")).to_be_visible()
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()


def test_token_in_the_fragment_is_stored_and_removed_from_the_url_and_history(visit):
    page = visit("prospects", "#prospects?for=Alder+Dairy")
    expect(page.get_by_role("heading", name="Prospects for Alder Dairy")).to_be_visible()
    assert page.url.endswith("/#prospects?for=Alder+Dairy")
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()

    page.evaluate("location.hash = 'token=from-a-previous-start'")
    expect(page.get_by_role("alert")).to_contain_text("not valid")
    page.evaluate("token => location.hash = `token=${token}`", page.token)
    expect(page.get_by_role("combobox", name="Find a supplier")).to_be_visible()
    history = page.context.new_cdp_session(page).send("Page.getNavigationHistory")
    assert not [entry["url"] for entry in history["entries"] if "token" in entry["url"]]
    assert page.token not in page.content()


def test_anonymous_visitor_sees_notes_and_signs_in_for_the_model_view(visit):
    page = visit("sessions", "#basket?item=P049&wish=go+fishing", anonymous=True)
    expect(page.locator(".card", has_text="Products for a purpose").locator(".note")).to_contain_text("'go fishing'")
    page.get_by_role("link", name="Model").click()
    page.get_by_label("Token").fill(page.token)
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="What the fit reported")).to_be_visible()


def test_explanation_request_has_the_filters_of_its_list(visit, fitted):
    excluded, expected = fitted("prospects").recommend("Alder Dairy", 2, where="region=North")["target"]
    page = visit("prospects", f"#prospects?for=Alder+Dairy&where=region=North&exclude={excluded}")
    with page.expect_response("**/v1/explain") as response:
        names(page).first.click()
    row = response.value.json()["explanation"]
    assert (row["target"], row["rank"]) == (expected, 1)
    page.get_by_role("button", name=f"Remove Without {excluded}").click()
    expect(names(page).first).to_have_text(excluded)
