"""The entry points of the `kgc` command and of the scripts in jobs/."""

import atexit
import gc
import io
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import typer

from kgc_ray.cli import audit, inference, mcp, serve, training, tune
from kgc_ray.errors import KgcError

_COMMANDS: dict[str, Callable[..., None]] = {
    "inspect": training.inspect_graph,
    "fetch": training.fetch_downloads,
    "enrich": training.enrich_graph,
    "collect": training.collect_paths,
    "train": training.train_model,
    "evaluate": inference.evaluate_model,
    "predict": inference.predict_answers,
    "score": inference.score_facts,
    "discover": inference.discover_facts,
    "audit": audit.audit_model,
    "update": training.update_model,
    "report": inference.report_models,
    "export": inference.export_model,
    "serve": serve.run_server,
    "mcp": mcp.run_mcp_server,
    "tune": tune.tune_settings,
}
_TYPER_OPTIONS: dict[str, Any] = {"add_completion": False, "pretty_exceptions_enable": False, "rich_markup_mode": None}

app = typer.Typer(help="Find the facts missing from a knowledge graph.", no_args_is_help=True, **_TYPER_OPTIONS)
for command_name, command in _COMMANDS.items():
    app.command(command_name)(command)


def main(arguments: list[str] | None = None) -> None:
    """Run `kgc` with `arguments`, or with those of the process. Always ends by raising `SystemExit`."""
    if sys.argv[1:2] == ["predict"] and not any(argument.startswith("--queries") for argument in sys.argv):
        # For one query, garbage collection of the imported libraries' objects would take a sixth of the run time.
        gc.disable()
        atexit.register(gc.freeze)
    _run_app(app, args=arguments)


def run_job(name: str, **defaults: str) -> None:
    """Run the command `name` on the Ray cluster that the job was submitted to, or else on an embedded one.

    `defaults` replace the default values of the command's parameters.
    """
    job = typer.Typer(**_TYPER_OPTIONS)
    job.command(name)(_COMMANDS[name])
    _run_app(job, default_map={"address": os.environ.get("RAY_ADDRESS", "local"), **defaults})


def _run_app(program: typer.Typer, **options: Any) -> None:
    from kgc_ray.progress import replace_control_characters, show_logs

    show_logs()
    if isinstance(sys.stdout, io.TextIOWrapper):  # the terminal's encoding may lack a name's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _exit_on_sigterm():
            program(**options)
    except (KgcError, OSError) as error:  # a full disk or a missing permission needs no traceback either
        print(replace_control_characters(f"Error: {error}"), file=sys.stderr)
        sys.exit(2)


@contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into SystemExit, so that the command stops its child processes and releases its locks."""

    def raise_system_exit(signal_number: int, frame: FrameType | None) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a second SIGTERM terminates immediately
        sys.exit(128 + signal_number)

    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, raise_system_exit)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
