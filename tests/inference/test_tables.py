"""DataFrames and Arrow tables as the input and the output of a `Ranker`."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import kgc_ray
from kgc_ray.inference.schemas import ScoredFact
from kgc_ray.inference.tables import ResultList
from tests.helpers import QUICK_FUSED


@pytest.fixture(scope="module")
def numbered(tmp_path_factory):
    """A ranker that was trained on a DataFrame with integer ids."""
    entities = np.arange(60)
    facts = pd.concat(
        pd.DataFrame({"head": entities, "relation": name, "tail": (entities + offset) % 60})
        for name, offset in (("next", 1), ("second", 2), ("third", 3))
    )
    settings = QUICK_FUSED | {"without": "text,projection,words"}
    return kgc_ray.train(facts, tmp_path_factory.mktemp("models") / "numbered", settings=settings)


@pytest.mark.parametrize("convert", [lambda frame: frame, pa.table, lambda frame: frame.to_dict("records")])
def test_a_table_with_integer_ids_and_missing_cells_equals_its_queries_as_text(numbered, convert):
    frame = pd.DataFrame({"head": [7, None], "relation": ["next", "third"], "tail": [None, 12]}, index=[5, 3])
    expected = [{"head": "7", "relation": "next", "top": 3}, {"tail": "12", "relation": "third", "top": 3}]
    assert numbered.predict_many(convert(frame), top=3) == numbered.predict_many(expected)


def test_integer_ids_name_entities_in_every_call(numbered):
    expected = numbered.predict(head="7", relation="next", candidates=["9", "10"])
    assert numbered.predict(head=np.int64(7), relation="next", candidates=np.array([9, 10])) == expected
    assert numbered.score([(7, "next", 9.0)]) == numbered.score([("7", "next", "9")])


def test_predictions_become_a_row_per_answer(numbered):
    predictions = numbered.predict_many([{"head": 7, "relation": "next"}, {"tail": 9, "relation": "third"}], top=2)
    frame = predictions.to_pandas()
    assert frame[["query", "rank"]].values.tolist() == [[1, 1], [1, 2], [2, 1], [2, 2]]
    assert frame["relation"].tolist() == ["next", "next", "third", "third"]
    assert frame["probability"].tolist() == [answer.probability for each in predictions for answer in each.answers]
    assert predictions[1].answers.to_arrow()["id"].to_pylist() == frame["id"].tolist()[2:]


def test_discovered_facts_can_be_filtered_as_a_dataframe_and_scored_again(numbered):
    facts = numbered.discover(6, context="train")
    rescored = numbered.score(facts.to_pandas().iloc[::-2], context="train")
    assert [fact.key for fact in rescored] == [fact.key for fact in facts[::-2]]
    assert rescored.to_pandas()["probability"].tolist() == pytest.approx(
        [fact.probability for fact in facts[::-2]], abs=1e-4
    )
    assert len(facts[:2].to_arrow()) == 2
    assert pickle.loads(pickle.dumps(facts)).to_arrow() == facts.to_arrow()


def test_an_empty_table_gives_an_empty_table_with_typed_columns(numbered):
    empty = pd.DataFrame(columns=["head", "relation", "tail"])
    assert numbered.score(empty).to_arrow().schema == numbered.score([(1, "next", 5)]).to_arrow().schema
    assert numbered.predict_many(empty).to_arrow().shape[0] == 0


@pytest.mark.parametrize(
    ("row", "message"),
    [([None] * 3, "row 2: every cell is missing"), ([1, "next", None], "row 2"), ([1, "next", 777], "row 2.*777")],
)
def test_an_invalid_row_is_named(numbered, row, message):
    with pytest.raises(kgc_ray.KgcError, match=message):
        numbered.score(pd.DataFrame([[1, "next", 5], row], columns=["head", "relation", "tail"]))


def test_timestamps_in_a_dataframe_are_dates(temporal_ranker):
    expected = temporal_ranker.score(temporal_ranker.graph.test[:3], context="train")
    frame = expected.to_pandas()[["head", "relation", "tail", "time"]]
    frame["time"] = pd.to_datetime(frame["time"])
    assert temporal_ranker.score(frame, context="train") == expected
    assert temporal_ranker.score(frame.itertuples(index=False), context="train") == expected


def test_names_stay_text_in_a_rendered_table():
    names = {"head_name": "<script>alert(1)</script>", "relation_name": "r", "tail_name": "t"}
    fact = ScoredFact(head="h", relation="r", tail="t", **names, probability=0.25, known=False, evidence=[])
    page = ResultList(ScoredFact, [fact])._repr_html_()
    assert "<td>&lt;script&gt;alert(1)&lt;/script&gt;</td>" in page
    assert "<td>0.250</td>" in page
