"""The review of missing facts, in Chromium."""

import csv
import re

import pytest
from playwright.sync_api import expect

import kgc_ray
from benchmarks.serving import wait_until
from kgc_ray.inference.review import Decision
from kgc_ray.storage import Directory
from tests.serve.explorer.helpers import (
    PHONE,
    build_url,
    format_statement,
    get_statement,
    open_review,
    write_facts,
)
from tests.serve.test_launch import run_server

pytestmark = pytest.mark.slow


def list_decisions(site):
    return [(format_statement(decision), decision.verdict) for decision in site.read_store().decisions]


def expect_totals(page, accepted_count, rejected_count):
    expect(page.locator(".decided h2")).to_have_text(f"{accepted_count} accepted, {rejected_count} rejected")


def get_center(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


@pytest.mark.parametrize(("label", "verdict"), [("Accept", "accepted"), ("Reject", "rejected")])
def test_double_tap_on_a_phone_decides_one_fact_and_confirms_it(open_page, site, label, verdict):
    page = open_page(**PHONE)
    card = open_review(page, site).first
    statement, button = get_statement(card), card.get_by_role("button", name=label)
    button.scroll_into_view_if_needed()
    position = get_center(button)
    page.touchscreen.tap(*position)
    card.get_by_role("button", name="Undo").wait_for()
    page.touchscreen.tap(*position)

    expect(card.locator(".decision")).to_have_text(verdict.capitalize())
    expect(card.locator(".decision")).to_be_in_viewport()
    expect(card.get_by_role("button", name="Undo")).to_be_enabled()
    assert list_decisions(site) == [(statement, verdict)]
    heights = page.locator("button:visible, select, nav a").evaluate_all("all => all.map((e) => e.offsetHeight)")
    assert min(heights) >= 44
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["viewport"]["width"]


def test_double_click_and_double_key_press_decide_one_fact_each(page, site):
    cards = open_review(page, site)
    first, second = get_statement(cards.first), get_statement(cards.nth(1))
    cards.first.get_by_role("button", name="Accept").dblclick()
    page.keyboard.type("aa")
    page.keyboard.press("r")  # requests are sent in order, so this one is stored last
    expect(page.locator(".decided h2")).to_contain_text("1 rejected")
    assert list_decisions(site)[:-1] == [(first, "accepted"), (second, "accepted")]


def test_key_does_not_decide_a_card_that_is_off_screen(page, site):
    cards = open_review(page, site)
    first = get_statement(cards.first)
    cards.last.scroll_into_view_if_needed()
    page.keyboard.press("a")
    expect(page.locator("#toast")).to_contain_text("Nothing was decided")
    selected = page.locator('.fact[aria-current="true"]')
    expect(selected.locator(".statement")).to_be_in_viewport()
    visible = get_statement(selected)
    page.keyboard.press("r")
    expect_totals(page, 0, 1)
    assert list_decisions(site) == [(visible, "rejected")] != [(first, "rejected")]


def test_second_reviewer_neither_overwrites_nor_undoes_the_first(open_page, site):
    first_page, second_page = open_page(), open_page()
    second_page.clock.install()
    first_card, second_card = (open_review(page, site).first for page in (first_page, second_page))
    second_page.clock.pause_at(second_page.evaluate("Date.now() / 1000") + 1)  # stops its polling
    statement = get_statement(first_card)
    first_card.get_by_role("button", name="Accept").click()
    expect_totals(first_page, 1, 0)

    second_card.get_by_role("button", name="Reject").click()
    expect(second_page.locator("#toast")).to_have_text("Not saved. Another reviewer has decided this in the meantime.")
    expect(second_card.locator(".decision")).to_have_text("Accepted by another reviewer")
    second_page.clock.resume()
    second_page.keyboard.press("u")
    expect(second_page.locator("#toast")).to_have_text("You have made no decision to undo.")
    undo_button = second_page.locator(".history").get_by_role("button", name="Undo")
    undo_button.click()
    second_page.get_by_role("alertdialog").get_by_role("button", name="Cancel").click()
    assert list_decisions(site) == [(statement, "accepted")]

    undo_button.click()
    second_page.get_by_role("alertdialog").get_by_role("button", name="Undo it").click()
    expect_totals(first_page, 0, 0)
    expect(first_card.get_by_role("button", name="Accept")).to_be_visible()


def test_conflict_is_detected_on_two_ray_replicas(open_page, model_copy, tmp_path):
    facts = [("Lisbon", "part of", country) for country in ("Spain", "France", "Italy")]
    options = ("--workers", "2", "--suggestions", write_facts(tmp_path / "facts.tsv", facts, None))
    with run_server(model_copy, *options) as server:
        pages = [open_page(), open_page()]
        for page in pages:
            page.route("**/decisions/lookup", lambda route: route.abort())  # hides the other reviewer's decisions
        cards = [open_review(page, server) for page in pages]
        for index in range(len(facts)):
            cards[0].nth(index).get_by_role("button", name="Accept").click()
            expect_totals(pages[0], index + 1, 0)
            if not index:
                cards[1].first.get_by_role("button", name="Reject").click()
                expect(cards[1].first.locator(".decision")).to_have_text("Accepted by another reviewer")
        expect_totals(pages[1], len(facts), 0)


def test_every_decision_can_be_reached_and_shows_on_its_entity_page(page, site):
    facts = site.ranker.score([site.name_fact(f"member{index:02}", "visited", "twin1") for index in range(60)])
    site.read_store().record_many([Decision(**dict(fact), verdict="rejected") for fact in facts])
    oldest = format_statement(facts[0])

    page.goto(build_url(site, "entity", id="member00"))
    expect(page.locator(".history li")).to_contain_text([f"Rejected by another reviewer{oldest}"])
    expect(page.locator(".missing .fact", has_text=oldest).get_by_role("button", name="Accept")).to_have_count(0)

    open_review(page, site)
    page.get_by_role("button", name="Show older (50)").click()
    expect(page.locator(".history .statement")).to_have_text([format_statement(fact) for fact in reversed(facts)])
    page.get_by_label("Filter decisions").fill("member00")
    expect(page.locator(".history .statement")).to_have_text([oldest])
    page.locator(".history").get_by_role("button", name="Undo").click()
    page.get_by_role("button", name="Undo it").click()
    expect_totals(page, 0, 59)


def test_keyboard_review_exports_a_file_and_undo_after_the_update_is_refused(page, site, make_site, tmp_path):
    facts = [(f"member{index:02}", "visited", "twin1") for index in range(6)]
    site = make_site(suggestions=write_facts(tmp_path / "facts.tsv", facts, site.time))
    cards = open_review(page, site)
    selected = page.locator('.fact[aria-current="true"]')
    statements = []
    for key, totals in zip("arjauj", [(1, 0), (1, 1), (1, 1), (2, 1), (1, 1), (1, 1)], strict=True):
        statements.append(get_statement(selected))
        page.keyboard.press(key)
        expect_totals(page, *totals)
    assert list_decisions(site) == [(statements[0], "accepted"), (statements[1], "rejected")]
    with page.expect_download() as download:
        page.get_by_text("Download accepted").click()
    download.value.save_as(tmp_path / "accepted.csv")
    [accepted] = site.read_store().accepted
    assert next(csv.DictReader((tmp_path / "accepted.csv").read_text().splitlines()))["tail"] == accepted.tail

    page.route(re.compile(r"/review/decisions\?"), lambda route: route.abort())  # the page misses the update
    kgc_ray.update(site.model, tmp_path / "accepted.csv", site.model, force=True)
    site.wait_for_reload()
    cards.first.get_by_role("button", name="Undo").click()
    expect(cards.first.locator(".decision")).to_have_text("Accepted applied to the graph")
    assert site.read_store().accepted == [accepted]

    page.unroute_all()
    page.reload()
    row = page.locator(".history li", has_text="Accepted")
    expect(row.get_by_role("button")).to_have_text(["Remove…"])
    row.get_by_role("button").click()
    page.get_by_role("button", name="Mark as wrong").click()
    wait_until(lambda: site.read_store().corrections)
    updated = kgc_ray.update(site.model, out=tmp_path / "next", reviewed=True)
    assert not updated.score([dict(accepted)])[0].known


def test_symmetric_fact_and_its_reverse_are_one_card_and_one_decision(page, make_site, site, tmp_path):
    pair = [("member50", "knows", "member51"), ("member51", "knows", "member50")]
    site = make_site(suggestions=write_facts(tmp_path / "facts.tsv", pair, site.time))
    cards = open_review(page, site)
    expect(cards.locator(".symmetric")).to_have_text(["both directions"])
    page.keyboard.press("a")
    expect(page.get_by_text("Nothing is left to review.")).to_be_visible()
    expect_totals(page, 1, 0)
    for head, _, tail in pair:
        page.goto(build_url(site, "ask", entity=head, other=tail, time=site.time))
        card = page.locator(".fact", has_text=f"{head} knows {tail}")
        expect(card.locator(".decision")).to_have_text("Accepted")


def test_decisions_rerank_the_remaining_cards(page, site):
    cards = open_review(page, site)
    for index in range(5):
        cards.nth(index).get_by_role("button", name="Accept" if site.time else "Reject").click()  # against the model
        expect(cards.nth(index).get_by_role("button", name="Undo")).to_be_visible()

    queue = site.services[0].sync_decisions().suggestion_queue
    wait_until(lambda: queue.list_undecided(None)[0] and not queue.list_undecided(None)[1])
    selected = get_statement(cards.nth(5))
    facts = [dict(fact) for fact in queue.list_undecided(None)[0] if format_statement(fact) != selected][:11]
    expected = [fact.probability for fact in site.ranker.score(facts)]
    assert expected == pytest.approx(sorted(expected, reverse=True))
    page.wait_for_function(
        """(expected) => [...document.querySelectorAll(".queue .bar span")].slice(6).every(
            (bar, index) => Math.abs(parseFloat(bar.style.width) / 100 / expected[index] - 1) < 1e-3)""",
        arg=expected,
    )
    expect(cards).to_have_count(6 + len(expected))
    Directory(site.model).get_sibling(".review").delete_tree()
    assert [fact.probability for fact in site.ranker.score(facts)] != pytest.approx(expected, rel=1e-2)
