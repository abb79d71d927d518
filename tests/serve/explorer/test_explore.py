"""The home page, the search box and the entity page, in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from tests.serve.explorer.graphs import IMAGE, MEMBER_COUNT, SCRIPT
from tests.serve.explorer.helpers import PHONE, build_url, format_percent, format_statement

pytestmark = pytest.mark.slow


def search_entity(page, text):
    page.get_by_label("Search entities").press_sequentially(text)
    page.keyboard.press("Enter")


def test_home_page_lists_the_entities_with_the_most_facts(page, site):
    page.goto(site.url)
    graph = site.ranker.graph.full_graph
    expect(page.locator(".tile small")).to_have_text(
        [f"{degree:,} facts" for degree in sorted(graph.degrees, reverse=True)[:12]]
    )
    assert "Hub" in page.locator(".tile strong").all_inner_texts()


def test_enter_opens_only_an_entity_that_matches(page, site):
    page.goto(site.url)
    search_entity(page, "qzxwv")
    expect(page.get_by_role("listbox")).to_have_text("No entity has such a name.")

    page.get_by_label("Search entities").clear()
    search_entity(page, "Sprimgfield")
    expect(page.get_by_role("listbox")).to_contain_text("Did you mean")
    expect(page.get_by_role("option").locator("strong")).to_have_text(["Springfield"] * 2)
    expect(page.locator("h1")).to_have_text("What is this graph missing?")
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text("Springfield")

    search_entity(page, "hub")
    expect(page.locator("h1")).to_have_text("Hub")


def test_entity_page_shows_properties_and_every_known_fact(page, site):
    page.goto(build_url(site, "entity", id="Hub"))
    expect(page.locator(".properties dt")).to_have_text(["founded", "motto"])
    expect(page.locator(".properties dd")).to_have_text(["1905", IMAGE])
    group = page.locator(".group", has_text="joins Hub")
    group.get_by_role("button", name=f"and {MEMBER_COUNT - 20} more").click()
    expect(group.locator(".node a")).to_have_text([f"member{index:02}" for index in range(MEMBER_COUNT)])
    expect(group.get_by_role("button")).to_have_count(0)


def test_known_symmetric_fact_is_listed_once(page, site):
    page.goto(build_url(site, "entity", id="member01"))
    expect(page.locator(".group", has_text="knows").locator(".node a")).to_have_text(["member21"])


@pytest.mark.parametrize("options", [{}, PHONE], ids=["wide", "narrow"])
def test_known_facts_come_first_and_unlikely_suggestions_are_collapsed(open_page, site, options):
    page = open_page(**options)
    with page.expect_response("**/v1/entity/missing*") as response:
        page.goto(build_url(site, "entity", id="twin1"))
    probabilities = [fact["probability"] for fact in response.value.json()["facts"]]
    unlikely_count = sum(probability < 0.01 for probability in probabilities)
    assert unlikely_count
    expect(page.locator(".unlikely > summary")).to_contain_text(f"{unlikely_count} suggestion")
    expect(page.locator(".missing .fact:visible")).to_have_count(len(probabilities) - unlikely_count)
    expect(page.locator(".known .group").first).to_be_in_viewport()
    page.locator(".unlikely > summary").click()
    expect(page.locator(".missing .fact:visible")).to_have_count(len(probabilities))


def test_entity_page_shows_the_probabilities_of_score(page, site):
    with page.expect_response("**/v1/entity/missing*") as response:
        page.goto(build_url(site, "entity", id="member50"))
    facts = site.ranker.score(response.value.json()["facts"])
    expect(page.locator(".missing .statement")).to_have_text(list(map(format_statement, facts)))
    expect(page.locator(".missing .probability")).to_have_text([format_percent(fact.probability) for fact in facts])


def test_graph_text_is_escaped_and_fits_a_narrow_screen(page, site):
    page.set_viewport_size({"width": 340, "height": 700})
    page.goto(site.url)
    search_entity(page, "<script")
    expect(page.locator("h1")).to_have_text(SCRIPT)
    expect(page.locator(".description")).to_have_text(IMAGE)
    expect(page.locator(".missing .statement").first).to_contain_text(SCRIPT)
    assert page.locator("main script, main img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 340


def test_unknown_entity_offers_choices_and_a_failed_request_can_be_retried(page, site):
    page.goto(build_url(site, "entity", id="Springfield"))
    expect(page.get_by_role("alert")).to_have_text(re.compile("^2 entities are named “Springfield”"))
    page.route("**/v1/entity/missing*", lambda route: route.abort(), times=1)
    page.get_by_text("a city in Oregon").click()
    expect(page.locator(".missing").get_by_role("alert")).to_contain_text("cannot be reached")
    page.get_by_text("Try again").click()
    expect(page.locator(".missing .fact").first).to_be_attached()


def test_token_form_authenticates(page, start_server, fused_directory):
    page.goto(start_server(fused_directory, "secret"))
    for token, expected_text in (("wrong", "That token is wrong."), ("secret", "What is this graph missing?")):
        page.get_by_label("This server needs its token").fill(token)
        page.keyboard.press("Enter")
        expect(page.get_by_text(expected_text)).to_be_visible()
