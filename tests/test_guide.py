"""The guide's worked example runs as written, and gives the results that the guide describes."""

import re
import shlex

import pandas as pd
import pytest

import kgc_ray
from tests.helpers import CHECKOUT


@pytest.mark.slow
def test_worked_example(kgc, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    section = (CHECKOUT / "docs/guide.md").read_text(encoding="utf-8").partition("## A worked example")[2]
    results = [kgc(*shlex.split(arguments), "--json").json for arguments in re.findall(r"^kgc (.+)", section, re.M)]
    _, countries, relations, _, _, update = results

    test = kgc_ray.load_model("runs/places").manifest.test
    assert len(test.by_relation) == 1
    assert test.mrr > 2 * max(baseline.mrr for baseline in test.baselines.values())
    assert countries["probably_complete"]
    assert max(answer["probability"] for answer in countries["answers"]) < 0.1
    assert (relations["answers"][0]["name"], relations["answers"][0]["known"]) == ("part of", True)

    suggestions = pd.read_csv("suggestions.csv")
    assert suggestions["relation_name"].tolist() == ["part of"] * 20
    assert not suggestions["implied"].any()
    errors = pd.read_csv("errors.csv")
    assert len(errors) == 20
    assert errors[["suggested_head", "suggested_tail"]].notna().any(axis=None)
    assert update["added"]["facts"] == 20
