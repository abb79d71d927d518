"""A 429 lowers concurrency and waits."""

import time
from email.utils import formatdate
from itertools import count

import numpy as np
import pytest

from benchmarks.mock_llm_server import MODEL
from kgc_ray.errors import LlmError
from kgc_ray.llm.online_client import OnlineLlmClient
from kgc_ray.llm.rate_limit import RateLimiter, parse_retry_after
from kgc_ray.llm.settings import LlmConfig, LlmSettings
from kgc_ray.models.kermit.prompts import FewShotExamples, RelationPhrasePrompts
from tests.llm.mock_responses import GRAPH, PROMPT_COUNT, QUERY_COUNT, build_error


class MockClock:
    """Replaces the `time` module: `sleep` records its argument and advances the clock at once."""

    time = staticmethod(time.time)

    def __init__(self):
        self.sleeps = []

    def sleep(self, seconds):
        self.sleeps.append(seconds)

    def monotonic(self):
        return time.monotonic() + sum(self.sleeps)


@pytest.fixture
def clock(monkeypatch):
    mock_clock = MockClock()
    for module in ("server", "rate_limit"):
        monkeypatch.setattr(f"kgc_ray.llm.{module}.time", mock_clock)
    return mock_clock


def build_rate_limit(retry_after=None):
    return build_error("Rate limit reached", 429, {"retry-after": retry_after} if retry_after else None)


def test_minutes_of_429_responses_lose_no_query_and_use_no_attempt(enrich, server, clock, logs):
    server.fault = lambda body: build_rate_limit() if server.calls > 5 and sum(clock.sleeps) < 300 else None
    report = enrich(settings={"attempts": 1})
    assert (report.complete, report.queries.done, report.queries.calls) == (True, QUERY_COUNT, QUERY_COUNT)
    assert server.calls < PROMPT_COUNT + 60
    assert "concurrency=8" in logs()


def test_retry_after_is_honored(enrich, server, clock):
    server.fault = lambda body: build_rate_limit("200") if sum(clock.sleeps) < 150 else None
    assert enrich().complete
    assert server.calls == PROMPT_COUNT + 1


def test_a_permanent_429_ends_the_run_and_a_rerun_resumes(enrich, server, clock):
    # `server.calls` counts arrivals, so with concurrent requests it can pass 5 before five have been answered.
    response_counter = count(1)
    server.fault = lambda body: build_rate_limit() if next(response_counter) > 5 else None
    with pytest.raises(LlmError, match=r"rate_limit_timeout=600 s: .*Rate limit reached"):
        enrich()
    assert 500 < sum(clock.sleeps) <= 600
    server.fault = lambda body: None
    assert enrich().queries.calls == PROMPT_COUNT - 5


def test_a_prompt_over_the_token_rate_limit_fails_alone(enrich, server, clock):
    server.fault = lambda body: build_error("Request too large", 429) if "Subject: town1\\n" in str(body) else None
    assert enrich().queries.failed == 1
    assert not clock.sleeps


@pytest.mark.parametrize("retry_after", [None, "60"])
def test_the_online_client_times_out_quickly_and_recovers(server, clock, retry_after):
    client = OnlineLlmClient(LlmConfig.parse(f"openai:{MODEL}", server.url, LlmSettings()))
    prompts = RelationPhrasePrompts(FewShotExamples(GRAPH.train, 5), np.array([0]))
    server.fault = lambda body: build_rate_limit(retry_after)
    responses, reason = client(prompts)
    assert responses == [None]
    assert "rate-limits" in reason
    assert sum(clock.sleeps) <= 2

    server.fault = lambda body: None
    clock.sleep(60)
    assert None not in client(prompts)[0]


def test_concurrency_halves_once_for_simultaneous_429s_and_recovers():
    limiter, sent_at = RateLimiter(16), time.monotonic()
    for _ in range(16):
        limiter.record_rate_limit(sent_at, {})
    assert limiter.concurrency == 8
    for _ in range(10):
        limiter.record_rate_limit(time.monotonic(), {})
    assert limiter.concurrency == 1
    for _ in range(200):
        limiter.record_success()
    assert limiter.concurrency == 16


def test_retry_after_is_parsed_in_each_format():
    assert parse_retry_after({"retry-after-ms": "1500", "retry-after": "2"}) == 1.5
    assert parse_retry_after({"retry-after": formatdate(time.time() + 900, usegmt=True)}) == pytest.approx(900, abs=60)
    for invalid in ("", "soon", "-1", "nan", "inf"):
        assert parse_retry_after({"retry-after": invalid}) == 0
