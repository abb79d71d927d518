"""A method needs only its own module and one registry entry."""

import ast
import subprocess
import sys

from kgc_ray.models.registry import list_method_names
from tests.helpers import CHECKOUT

# `Recipe` is built from the registry on import, so the entry is added in a new process.
SCRIPT = """
import sys
from kgc_ray.models.registry import METHODS

METHODS["frequency"] = "tests.pipeline.example_method:FrequencyMethod"

from pathlib import Path
from tests.pipeline.test_new_method import check_frequency_method

check_frequency_method(Path(sys.argv[1]))
"""


def check_frequency_method(directory):
    import pytest

    import kgc_ray
    from kgc_ray.errors import SettingsError
    from kgc_ray.pipeline.fetch import fetch_models
    from kgc_ray.pipeline.recipe import read_overrides
    from tests.helpers import make_graph

    facts = [(f"person{index}", "lives_in", "lisbon" if index % 4 else f"town{index}") for index in range(100)]
    facts += [(f"person{index}", "knows", f"person{index + 1}") for index in range(99)]
    graph = make_graph(facts[20:], facts[:10], facts[10:20])
    trained = kgc_ray.train(graph, directory / "model", method="frequency", settings={"margin": 2, "smoothing": 0.5})
    assert trained.manifest.settings["frequency"] == {"smoothing": 0.5, "margin": 2}
    assert trained.manifest.training["visible_facts"] == len(facts) - 10
    assert not trained.manifest.training["has_refit_graph"]
    assert trained.manifest.test.hits_at_1 > 0.3
    assert not trained.manifest.uses_gpu

    loaded = kgc_ray.load_model(directory / "model")
    assert loaded.get_scorer("train").settings.smoothing == 0.5
    assert loaded.evaluate("test") == trained.manifest.test
    assert loaded.predict(head="person12", relation="lives_in").answers[0].id == "lisbon"

    kgc_ray.update(directory / "model", [("newcomer", "knows", "person1")], directory / "updated")
    retrained = kgc_ray.train(directory / "updated", directory / "retrained")
    assert retrained.manifest.settings == trained.manifest.settings
    assert retrained.predict(head="newcomer", relation="lives_in").answers[0].id == "lisbon"
    assert list(kgc_ray.write_report(directory / "model", directory / "report.html")["mrr"]) == ["model"]
    assert fetch_models(graph, {"method": "frequency"}, None) == {}

    assert read_overrides(None, {"margin": 0}) == {"kermit.margin": 0}
    with pytest.raises(SettingsError, match="smoothing is for --method frequency"):
        kgc_ray.train(graph, directory / "invalid", settings={"smoothing": 2})
    with pytest.raises(SettingsError, match="no use for --llm"):
        kgc_ray.train(graph, directory / "invalid", method="frequency", llm="hf:unused")


def test_a_registered_method_trains_loads_evaluates_and_predicts(tmp_path):
    subprocess.run([sys.executable, "-c", SCRIPT, tmp_path], cwd=CHECKOUT, check=True)
    assert (tmp_path / "model/frequency/settings.json").is_file()


def test_no_module_outside_models_compares_a_method_name():
    package = CHECKOUT / "kgc_ray"
    comparisons = [
        f"{path}:{node.lineno}"
        for path in package.rglob("*.py")
        if not path.is_relative_to(package / "models")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Compare)
        and any(isinstance(child, ast.Constant) and child.value in list_method_names() for child in ast.walk(node))
    ]
    assert comparisons == []
