"""Fitting a list of signals, with a checkpoint after each one."""

from collections.abc import Sequence
from dataclasses import replace

from kgc_ray.progress import log_duration
from kgc_ray.signals.base import FitContext, Signal
from kgc_ray.signals.validation import validate_parameters


def fit_signals(context: FitContext, signal_classes: Sequence[type[Signal]], label: str) -> tuple[Signal, ...]:
    """Return one fitted signal for each class, bound to `context.graph.train`.

    Parameters are written under `context.directory / label`. A resumed run reads them instead of fitting again.
    """
    context = replace(context, directory=context.directory / label)
    graph = context.graph.train
    log_suffix = "" if label == "signals" else f" ({label})"
    signals = []
    for cls in signal_classes:
        file_name = f"{cls.name}.safetensors"
        if not context.directory.has_file(file_name):
            with log_duration(f"Fitting {cls.name}{log_suffix}"):
                context.directory.write_arrays(file_name, validate_parameters(cls.name, cls.fit(context)))
        signals.append(cls(graph, graph, context.directory.read_arrays(file_name), context.models))
    return tuple(signals)


def continue_fitting(context: FitContext, signals: Sequence[Signal], label: str) -> tuple[Signal, ...]:
    """Return those `signals` that implement `continue_fit`, trained further on `context.graph.train` and bound to it.

    Parameters are stored as by `fit_signals`.
    """
    context = replace(context, directory=context.directory / label)
    graph = context.graph.train
    continued = []
    for signal in signals:
        file_name = f"{signal.name}.safetensors"
        if not context.directory.has_file(file_name):
            with log_duration(f"Fitting {signal.name} ({label})"):
                if (parameters := signal.continue_fit(context)) is None:
                    continue
                context.directory.write_arrays(file_name, validate_parameters(signal.name, parameters))
        continued.append(type(signal)(graph, graph, context.directory.read_arrays(file_name), context.models))
    return tuple(continued)
