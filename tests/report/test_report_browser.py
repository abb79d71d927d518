"""The report in Chromium, at the widths of a desktop and a phone."""

import pytest
from playwright.sync_api import expect

import kgc_ray
from tests.chromium import launch_chromium

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def report_path(fused_directory, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.html"
    kgc_ray.write_report(fused_directory, path, sample=15)
    return path


@pytest.mark.parametrize("width", [1280, 360])
def test_report_explains_the_metrics_the_baseline_and_the_weak_spots(browser, report_path, fused, width):
    page = browser.new_page(viewport={"width": width, "height": 800})
    page.goto(report_path.as_uri())
    evaluation = fused.evaluate()
    baseline = evaluation.baselines[evaluation.best_baseline]

    summary = page.locator("#summary")
    expect(summary).to_be_in_viewport(ratio=1)
    expect(summary).to_contain_text(f"came first for {evaluation.hits_at_1:.0%} of {evaluation.queries:,} queries")
    expect(summary).to_contain_text(f"{baseline.mrr:.3f} of the best baseline")
    expect(page.locator("#definitions")).to_contain_text("Mean reciprocal rank: the average of 1 / rank")
    expect(page.locator("#definitions")).to_contain_text("among the first k suggestions")
    expect(page.locator("#metrics .baseline")).to_have_count(len(evaluation.baselines))

    weaknesses = page.locator(".weaknesses")
    expect(weaknesses.locator("h3")).to_have_text(["Relations", "Direction", "Entities with few or many facts"])
    harder_end, metrics = min(evaluation.by_direction.items(), key=lambda item: item[1].mrr)
    first_direction = weaknesses.locator("li", has_text=", as in").first
    expect(first_direction).to_contain_text(f"{harder_end.capitalize()}s")
    expect(first_direction).to_contain_text(f"MRR {metrics.mrr:.3f}")

    expect(page.locator(".logic tr", has_text="part of").first).to_contain_text("acyclic")
    missing_count = sum(row.missing_count for row in fused.estimate_incompleteness())
    expect(page.locator(".incompleteness")).to_contain_text(f"it lacks {missing_count:,.0f} more")

    overflowing = "elements => elements.filter(e => e.scrollWidth > e.clientWidth).map(e => e.innerText.slice(0, 40))"
    assert page.locator("html, section").evaluate_all(overflowing) == []
