"""The `serve` command."""

from typing import Annotated

from typer import Option

from kgc_ray.cli import options as common


def run_server(
    model: common.ModelPath,
    host: Annotated[
        str, Option(help="The address to listen on. Any but loopback requires a token in KGC_TOKEN.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65_535)] = 8000,
    workers: Annotated[int, Option(min=1, help="Number of replicas. More than one run on Ray Serve.")] = 1,
    max_workers: Annotated[int | None, Option(min=1, help="Autoscale up to this many replicas.")] = None,
    gpus: Annotated[float | None, Option(min=0, max=1, help="GPUs per replica.", show_default="by the model")] = None,
    queue: Annotated[int, Option(min=1, help="Requests that may wait at a replica. More get a 503.")] = 512,
    hosts: Annotated[list[str] | None, Option("--allow-host", help="An accepted Host name. Repeatable.")] = None,
    suggestions: Annotated[str | None, Option(help="Review these facts, or this output of kgc audit.")] = None,
    address: Annotated[
        str | None, Option(help="Run on Ray Serve, on this cluster: HOST:PORT, auto, or local for an embedded Ray.")
    ] = None,
    llm: common.OptionalLlm = None,
    llm_url: common.LlmUrl = None,
) -> None:
    """Serve the HTTP interface and the explorer: one replica in this process, or several on Ray Serve."""
    from kgc_ray.pipeline.runs import resolve_persistent_directory
    from kgc_ray.serve.launch import serve_model
    from kgc_ray.serve.settings import ServeSettings
    from kgc_ray.storage import Directory

    paths = {
        "model": str(resolve_persistent_directory(model)),
        "suggestions": suggestions and str(Directory(suggestions)),
    }
    resources = {"workers": workers, "max_workers": max_workers, "gpus": gpus, "queue": queue}
    settings = ServeSettings.parse(paths | resources | {"allowed_hosts": hosts or (), "llm": llm, "llm_url": llm_url})
    serve_model(settings, host, port, address)
