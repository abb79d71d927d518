"""`PredictionList`: the predictions of several queries, which convert to one table of answers."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from kgc_ray.inference.schemas import Answer, NewEntity, Prediction, PredictRequest
from kgc_ray.inference.tables import ResultList, TableView

_REQUEST_COLUMNS = ("head", "relation", "tail", "time")


class PredictionList(list[Prediction], TableView):
    """One prediction per request, in order."""

    def __init__(self, requests: Sequence[PredictRequest], predictions: Sequence[Prediction]) -> None:
        super().__init__(predictions)
        self._queries = list(zip(predictions, requests, strict=True))  # unaffected by changes to the list

    def to_arrow(self) -> pa.Table:
        """Return one row per answer: `query` and `rank`, which count from 1, the query's fields and the answer's."""
        answers = ResultList(Answer, (answer for prediction, _ in self._queries for answer in prediction.answers))
        answer_counts = [len(prediction.answers) for prediction, _ in self._queries]
        query_indices = np.repeat(np.arange(len(answer_counts)), answer_counts)
        columns = {"query": pa.array(query_indices + 1)}
        for name in _REQUEST_COLUMNS:
            values = (getattr(request, name) for _, request in self._queries)
            cells = [value.name if isinstance(value, NewEntity) else value for value in values]
            columns[name] = pa.array(cells, pa.string()).take(query_indices)
        columns["rank"] = pa.array([rank + 1 for count in answer_counts for rank in range(count)], pa.int64())
        table = answers.to_arrow()
        return pa.table(columns | dict(zip(table.column_names, table.columns, strict=True)))
