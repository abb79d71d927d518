"""A key never goes over plain HTTP to a remote host. A mock server is the HTTP proxy, so none is contacted."""

import pytest
from aiohttp import web

from benchmarks.mock_llm_server import MockLlmServer
from kgc_ray.errors import LlmError
from kgc_ray.llm.endpoint import Endpoint
from tests.llm.mock_responses import build_error

KEY, REMOTE_URL = "sk-secret-key", "http://llm.invalid/v1"


@pytest.fixture
def proxy(monkeypatch):
    """The server that receives every proxied request. `headers` holds those of each."""
    with MockLlmServer() as running:
        running.headers = []
        running.intercept = lambda request: running.headers.append(dict(request.headers))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{running.port}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY"):
            monkeypatch.setenv(name, KEY)
        yield running


def test_a_keyless_remote_server_works_and_gets_no_key(enrich, proxy):
    assert enrich(llm_url=REMOTE_URL).complete
    assert {headers["Host"] for headers in proxy.headers} == {"llm.invalid"}
    assert KEY not in str(proxy.headers)


def test_a_401_from_a_remote_http_server_is_explained(enrich, proxy):
    proxy.key = KEY
    with pytest.raises(LlmError, match=r"never sent over plain HTTP to the remote host llm\.invalid\. Use an https"):
        enrich(llm_url=REMOTE_URL)
    assert KEY not in str(proxy.headers)


def test_a_key_in_the_query_is_not_sent_to_a_remote_http_server(enrich, proxy):
    with pytest.raises(LlmError, match=r"credential in its query \(api_key\)") as raised:
        enrich(llm_url=f"{REMOTE_URL}?api_key={KEY}")
    assert KEY not in str(raised.value)
    assert not proxy.headers


def test_a_request_to_loopback_bypasses_the_proxy(enrich, server, proxy):
    server.key = KEY
    assert enrich().complete
    assert not proxy.headers


def test_a_redirect_to_another_origin_carries_no_key(enrich, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with MockLlmServer() as target:
        received_headers = []
        target.intercept = lambda request: received_headers.append(dict(request.headers))
        server.intercept = lambda request: (
            web.Response(status=307, headers={"Location": f"http://127.0.0.1:{target.port}{request.path}"})
            if request.headers.get("api-key") == KEY
            else build_error("Access denied", 401)
        )
        assert enrich().complete
    assert received_headers
    assert KEY not in str(received_headers)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        *((f"http://{host}:8000/v1", True) for host in ("localhost", "127.0.0.1", "127.9.9.9", "[::1]", "0.0.0.0")),
        *((f"http://{host}/v1", False) for host in ("192.0.2.1", "127.0.0.1.invalid", "localhost.invalid", "gpu-box")),
        ("https://llm.invalid/v1", True),
    ],
)
def test_only_https_and_loopback_urls_are_secure(url, expected):
    assert Endpoint.from_url(url).is_secure == expected
