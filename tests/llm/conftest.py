import pytest

import kgc_ray
from benchmarks.mock_llm_server import MODEL
from tests.llm.mock_responses import GRAPH


@pytest.fixture
def enrich(server, tmp_path):
    """`kgc_ray.enrich` of a small graph into `tmp_path / "text"`, on the mock server unless `llm_url` is given."""

    def run_enrich(llm=f"openai:{MODEL}", **options):
        return kgc_ray.enrich(GRAPH, tmp_path / "text", llm=llm, **{"llm_url": server.url} | options)

    return run_enrich
