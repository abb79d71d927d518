"""The generated reference pages are current, and the docs' relative links resolve."""

import re

import pytest

from kgc_ray.io.options import ReadOptions
from kgc_ray.pipeline.recipe import Recipe, flatten_settings
from kgc_ray.serve.settings import ServeSettings
from scripts.generate_reference import DOCS_DIRECTORY, PAGES, generate_settings_page, iterate_model_classes
from tests.helpers import CHECKOUT

MARKDOWN_PATHS = sorted([*CHECKOUT.glob("*.md"), *DOCS_DIRECTORY.glob("*.md")])


def read_prose(path):
    """Return a Markdown file's text without its fenced code blocks."""
    return re.sub(r"^ *```.*?^ *```", "", path.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


def list_anchors(path):
    """Return the anchors that GitHub derives from the headings of a Markdown file."""
    headings = re.findall(r"^#+ (.+)", read_prose(path), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


def find_broken_links(path):
    """Return the relative links in a Markdown file whose file or anchor does not exist."""
    broken_links = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", read_prose(path)):
        file_name, _, anchor = link.partition("#")
        target = path.parent / file_name if file_name else path
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(link)
    return broken_links


@pytest.mark.parametrize("file_name", PAGES)
def test_generated_page_is_current(file_name):
    actual = (DOCS_DIRECTORY / file_name).read_text(encoding="utf-8")
    assert actual == PAGES[file_name](), "run: python scripts/generate_reference.py"


@pytest.mark.parametrize("settings_class", [Recipe, ReadOptions, ServeSettings])
def test_every_setting_has_a_description(settings_class):
    undescribed = [
        f"{cls.__name__}.{name}"
        for cls in iterate_model_classes(settings_class)
        for name, field in cls.model_fields.items()
        if not field.description
    ]
    assert not undescribed


def test_settings_page_lists_every_setting_under_its_group():
    sections = dict(re.findall(r"^#+ (.+)\n((?:(?!#).*\n)*)", generate_settings_page(), re.MULTILINE))
    for dotted_name, _ in flatten_settings(Recipe().model_dump()):
        group, _, name = dotted_name.rpartition(".")
        assert f"\n| `{name}` |" in sections[group or "General"], dotted_name
    assert "| `512` | `1024` |" in sections["kermit.training"]  # the batch size on a CPU and on a GPU


@pytest.mark.parametrize("path", MARKDOWN_PATHS, ids=lambda path: path.name)
def test_relative_links_resolve(path):
    assert not find_broken_links(path)


def test_link_check_finds_missing_files_and_anchors(tmp_path):
    path = tmp_path / "page.md"
    path.write_text("## A `b`, c\n[1](#a-b-c) [2](page.md#d) [3](other.md) [4](https://example.org/e)\n")
    assert find_broken_links(path) == ["page.md#d", "other.md"]
