"""The Ask page, in Chromium."""

import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

import kgc_ray.serve
from kgc_ray.signals.registry import get_signal_class, list_signal_names
from tests.serve.explorer.graphs import MEMBER_COUNT
from tests.serve.explorer.helpers import build_url, format_percent

pytestmark = pytest.mark.slow


def select_trained_query(site):
    """Return the head and the relation of a fact that the model was trained on, and its time."""
    if not site.time:
        return {"head": "Lisbon", "relation": "part_of", "time": None}
    return {"head": "e1", "relation": "visits", "time": site.time}


def test_known_answers_are_shown(page, site):
    page.goto(build_url(site, "entity", id="Hub"))
    page.locator(".group", has_text="joins Hub").get_by_text("What else?").click()
    known = page.locator(".answers .known").first
    expect(known.locator("h3")).to_contain_text(f"Known answers ({MEMBER_COUNT})")
    known.get_by_role("button").click()
    expect(known.locator(".node")).to_have_count(MEMBER_COUNT)
    if site.time:
        page.get_by_label("Day").fill("2014-06-16")
        page.get_by_role("button", name="Ask").click()
        expect(known).to_contain_text("Known answers (0) on 2014-06-16")
        expect(page.locator(".answers .known").last).to_contain_text(f"Known answers ({MEMBER_COUNT}) at any time")


def test_answers_have_the_probability_of_score_with_evidence_and_readable_signals(page, site):
    query = select_trained_query(site)
    page.goto(build_url(site, "ask", entity=query["head"], relation=query["relation"], time=query["time"]))
    prediction = site.ranker.predict(**query)
    answers = sorted(prediction.answers, key=lambda answer: -answer.probability)
    scored_facts = site.ranker.score([query | {"tail": answer.id} for answer in answers])
    expect(page.locator(".answers .statement .entity:last-of-type")).to_have_text([answer.name for answer in answers])
    expect(page.locator(".answers .probability")).to_have_text([format_percent(f.probability) for f in scored_facts])
    path_labels = [path.get_attribute("aria-label") for path in page.locator(".answers .path").all()]
    assert path_labels == [evidence.text for answer in answers for evidence in answer.evidence if evidence.facts]
    expect(page.locator(".complete")).to_have_count(int(prediction.probably_complete))

    labels = re.findall(r"(?:: |· )(.+?) \(\d+%\)", "\n".join(page.locator(".attributions").all_text_contents()))
    assert labels
    assert not {label.lower() for label in labels} & set(list_signal_names())


def test_every_signal_has_a_label():
    source = (Path(kgc_ray.serve.__file__).parent / "explorer" / "signals.js").read_text()
    built_in = [name for name in list_signal_names() if get_signal_class(name).__module__.startswith("kgc_ray.")]
    assert set(built_in) <= set(re.findall(r'\["([\w-]+)", "', source))


def test_complete_query_is_announced(page, start_server, fused, fused_directory):
    relation = fused.graph.relations.resolve("instance_of")
    heads = fused.graph.train.facts.heads[fused.graph.train.facts.relations == relation][:20]
    queries = [{"head": fused.graph.entities.ids[head], "relation": "instance_of"} for head in heads]
    head = next(q["head"] for q, p in zip(queries, fused.predict_many(queries), strict=True) if p.probably_complete)
    page.goto(f"{start_server(fused_directory)}/#/ask?entity={head}&relation=instance_of")
    expect(page.locator(".complete")).to_contain_text("Probably complete.")


def test_ambiguous_name_keeps_the_form_and_offers_the_choices(page, site):
    page.goto(build_url(site, "ask"))
    page.get_by_label("Entity", exact=True).fill("Springfield")
    page.get_by_label("Entity", exact=True).blur()
    page.get_by_label("Relation", exact=True).select_option(label="visited")
    page.get_by_role("button", name="Ask").click()
    expect(page.get_by_role("alert")).to_have_text("2 entities are named “Springfield”. Which one do you mean?")
    expect(page.get_by_label("Entity", exact=True)).to_have_value("Springfield")
    expect(page.get_by_label("Relation", exact=True)).to_have_value("visited")
    page.locator(".answers").get_by_text("a city in Illinois").click()
    expect(page.locator(".answers .known").last.locator(".node a")).to_have_text(["Hub"])


def test_direction_is_a_sentence_that_follows_the_form(page, site):
    page.goto(build_url(site, "ask", entity="Hub"))
    page.get_by_label("Relation", exact=True).select_option(label="joins")
    expect(page.get_by_role("radiogroup").locator("label")).to_have_text(
        ["What completes “Hub joins …”?", "What completes “… joins Hub”?"]
    )
    page.get_by_label("… joins Hub").check()
    page.get_by_role("button", name="Ask").click()
    expect(page.locator(".answers .known").last).to_contain_text(f"Known answers ({MEMBER_COUNT})")


def test_invalid_input_gets_a_sentence_and_keeps_the_form(page, site):
    time_message = "The time 'soon' is not a valid date."
    for fields, message in [
        ({"name": " "}, "The name is missing."),
        ({"name": "x" * 2_001}, "The name is too long. Use at most 2,000 characters."),
        ({"entity": "Hub", "time": "soon"}, time_message),
        ({"entity": "Hub", "relation": "nearby"}, "No relation is named “nearby”."),
        ({"entity": "qzxwv"}, "No entity is named “qzxwv”."),
    ]:
        page.goto(build_url(site, "ask", **{"relation": "joins", "time": site.time} | fields))
        expect(page.get_by_role("alert")).to_have_text(message)
        expect(page.get_by_role("button", name="Ask")).to_be_visible()


def test_implied_fact_is_marked(page, site):
    page.goto(build_url(site, "ask", entity="step00", other="step02", time=site.time))
    expect(page.locator(".fact", has=page.locator(".implied")).locator(".statement")).to_contain_text(
        ["step00 precedes step02"]
    )


def test_relations_between_two_entities(page, site):
    page.goto(build_url(site, "ask"))
    page.get_by_label("How two entities are related").check()
    for label, name in (("Entity", "member03"), ("Second entity", "Hub")):
        page.get_by_label(label, exact=True).fill(name)
        page.keyboard.press("Enter")
        expect(page.get_by_role("listbox")).to_have_count(0)
    if site.time:
        page.get_by_label("Day").fill(site.time)
    page.get_by_role("button", name="Ask").click()
    known, *others = site.ranker.predict_relations("member03", "Hub", time=site.time, include_known=True).answers
    assert (known.name, known.known) == ("joins", True)
    expect(page.locator(".answers .statement .relation")).to_have_text([answer.name for answer in (known, *others)])
    expect(page.locator(".answers .fact").first.locator(".tag")).to_have_text("known")
    expect(page.locator(".answers .probability")).to_have_text([format_percent(a.probability) for a in others])


def test_new_entity_is_predicted_from_its_description(page, start_server, fused, fused_directory):
    page.goto(f"{start_server(fused_directory)}/#/ask")
    page.get_by_label("A new entity").check()
    page.get_by_label("New entity name").fill("Faro")
    page.get_by_label("New entity description").fill("a port in southern Portugal")
    page.get_by_label("Relation", exact=True).select_option(label="part of")
    page.get_by_role("button", name="Ask").click()
    head = {"name": "Faro", "description": "a port in southern Portugal"}
    best = max(fused.predict(head=head, relation="part of").answers, key=lambda answer: answer.probability)
    expect(page.locator(".answers .statement").first).to_have_text(f"Faro part of {best.name}")
