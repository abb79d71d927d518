"""The `mcp` command."""

import signal
from typing import Annotated

from typer import Option

from kgc_ray.cli import options as common


def run_mcp_server(
    model: common.ModelPath,
    llm: common.OptionalLlm = None,
    llm_url: common.LlmUrl = None,
    json: Annotated[bool, Option("--json", help="Has no effect: the output is always JSON-RPC.")] = False,
) -> None:
    """Give an LLM agent read-only tools, as a Model Context Protocol server on standard input and output."""
    from kgc_ray.serve.agents.server import create_mcp_server
    from kgc_ray.serve.service import suppress_progress_logs

    server = create_mcp_server(model, llm=llm, llm_url=llm_url)
    suppress_progress_logs()
    # An exception from a signal handler would wait for the SDK's blocking read of standard input.
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, signal.SIG_DFL)
    server.run("stdio")
