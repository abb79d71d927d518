"""The review of wrong facts and of duplicate entities, in Chromium."""

import pytest
from playwright.sync_api import expect

import kgc_ray
from kgc_ray.inference.audit.files import write_audit_results
from kgc_ray.inference.audit.schemas import AuditedFact
from kgc_ray.inference.tables import ResultList
from tests.serve.explorer.helpers import build_url, format_percent, format_statement, get_statement, open_review

pytestmark = pytest.mark.slow


def test_findings_of_an_audit_are_listed_with_their_reasons(page, start_server, fused, fused_directory):
    page.goto(f"{start_server(fused_directory)}/#/review")
    page.get_by_role("link", name="Wrong facts").click()
    findings = fused.audit(5)
    expect(page.locator(".queue .fact-header .statement")).to_contain_text(list(map(format_statement, findings)))
    first_card = page.locator(".queue .fact").first
    expect(first_card.locator(".probability b")).to_have_text(format_percent(findings[0].error_probability))
    reasons = [reason.get_attribute("aria-label") for reason in first_card.locator(".reason").all()]
    assert reasons == [evidence.text for evidence in findings[0].evidence]


def test_decisions_on_findings_feed_an_update(page, site, make_site, tmp_path):
    known = site.ranker.score([site.name_fact(f"member6{index}", "joins", "Hub") for index in range(3)])
    findings = [AuditedFact(**dict(fact), error_probability=0.9) for fact in known]
    findings[0] = findings[0].model_copy(update={"suggested_tail": "twin1", "suggested_tail_name": "Springfield"})
    write_audit_results(tmp_path / "audit.csv", ResultList(AuditedFact, findings), has_times=bool(site.time))
    site = make_site(suggestions=str(tmp_path / "audit.csv"))
    cards = open_review(page, site)
    expect(cards.get_by_role("button", name="Replace")).to_have_count(1)
    for card, label in zip(cards.all(), ("Replace", "Remove", "Keep"), strict=True):
        card.get_by_role("button", name=label).click()
    expect(page.locator(".decided h2")).to_have_text("1 kept, 1 removed, 1 replaced")
    assert site.read_store().decisions == []

    with page.expect_download() as download:
        page.get_by_text("Download corrections").click()
    download.value.save_as(tmp_path / "corrections.csv")
    updated = kgc_ray.update(site.model, out=site.model, corrections=tmp_path / "corrections.csv", force=True)
    facts = [*findings, findings[0].replacement]
    assert [fact.known for fact in updated.score([dict(fact) for fact in facts])] == [False, False, True, True]
    site.wait_for_reload()
    expect(page.locator(".history .decision")).to_have_text(
        ["Kept", "Removed applied to the graph", "Replaced applied to the graph"]
    )
    expect(page.locator(".history").get_by_role("button", name="Undo")).to_have_count(1)


def test_duplicates_from_a_file_are_merged_by_an_update(open_page, site, make_site, tmp_path):
    pairs = site.ranker.find_duplicates(300)
    write_audit_results(tmp_path / "pairs.csv", pairs, has_times=False)
    site, page = make_site(suggestions=str(tmp_path / "pairs.csv")), open_page()
    cards = open_review(page, site)
    pair = pairs[0]
    assert get_statement(cards.first) == f"{pair.second_name} is a duplicate of {pair.first_name}"
    page.keyboard.press("m")
    expect(page.locator(".decided h2")).to_have_text("1 merged, 0 kept apart")
    page.keyboard.press("u")
    expect(page.locator(".decided h2")).to_have_text("0 merged, 0 kept apart")
    cards.first.get_by_role("button", name="Swap").click()
    cards.first.get_by_role("button", name="Merge").click()
    expect(page.locator(".decided h2")).to_have_text("1 merged, 0 kept apart")

    entities = kgc_ray.update(site.model, out=site.model, reviewed=True, force=True).graph.entities
    assert entities.ids[entities.resolve(pair.first)] == pair.second
    site.wait_for_reload()
    expect(page.locator(".history .decision")).to_have_text("Merged applied to the graph")
    page.goto(build_url(site, "entity", id=pair.first))
    expect(page.locator("h1")).to_have_text(pair.second_name)
