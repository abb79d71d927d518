"""Locators and expected texts of the explorer's pages."""

from urllib.parse import urlencode

from playwright.sync_api import expect

from tests.helpers import write_tsv

PHONE = {"viewport": {"width": 360, "height": 700}, "has_touch": True, "is_mobile": True}


def build_url(site, page_name, **fields):
    return f"{site.url}/#/{page_name}?{urlencode({name: value for name, value in fields.items() if value})}"


def open_review(page, site, **fields):
    """Open the review page, and return the locator of its cards once the first can be decided."""
    page.goto(build_url(site, "review", **fields))
    cards = page.locator(".queue .fact")
    expect(cards.first.get_by_role("button").first).to_be_enabled()
    return cards


def get_statement(card):
    return card.locator(".fact-header .statement").inner_text()


def write_facts(path, facts, time):
    """Write `facts` as a TSV file, with the date `time` if it is not None."""
    return str(write_tsv(path, [(*fact, time) if time else fact for fact in facts]))


def format_statement(fact):
    """Return the text that the explorer shows for the `NamedFact` `fact`."""
    return f"{fact.head_name} {fact.relation_name} {fact.tail_name}" + (f" on {fact.time}" if fact.time else "")


def format_percent(probability):
    """Return the text that the explorer shows for `probability`."""
    return "<1%" if probability < 0.01 else ">99%" if probability > 0.99 else f"{int(100 * probability + 0.5)}%"
