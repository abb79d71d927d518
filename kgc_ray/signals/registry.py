"""The signal registry: the built-in signals, those passed to `register_signal`, and installed entry points."""

import inspect
import re
from importlib.metadata import EntryPoint, entry_points

from kgc_ray.errors import KgcError, ModelError, SettingsError
from kgc_ray.signals.base import Signal
from kgc_ray.signals.constant_rules import ConstantRuleSignal
from kgc_ray.signals.ease import EaseSignal
from kgc_ray.signals.embedding import EmbeddingSignal, TemporalEmbeddingSignal
from kgc_ray.signals.lexical import LexicalSignal
from kgc_ray.signals.neighbours import NeighbourSignal
from kgc_ray.signals.path_rules import PathRuleSignal
from kgc_ray.signals.priors import PriorSignal
from kgc_ray.signals.projection import ProjectionSignal
from kgc_ray.signals.properties import PropertySignal
from kgc_ray.signals.relation_text import RelationTextSignal
from kgc_ray.signals.text import TextSimilaritySignal
from kgc_ray.signals.time_rules import TimeRuleSignal

ENTRY_POINT_GROUP = "kgc_ray.signals"

# A name becomes a file name, so it has no separator or dot, and no upper case that a file system might ignore.
_SAFE_NAME = re.compile(r"[a-z][a-z0-9_-]{0,63}")
# The fused ranker's own file and feature group, and the device names of Windows.
_RESERVED_NAME = re.compile(r"fusion|shortlist|con|prn|aux|nul|(com|lpt)\d")

_SIGNAL_CLASSES: dict[str, type[Signal]] = {
    cls.name: cls
    for cls in (
        ConstantRuleSignal,
        EaseSignal,
        EmbeddingSignal,
        LexicalSignal,
        NeighbourSignal,
        PathRuleSignal,
        PriorSignal,
        ProjectionSignal,
        PropertySignal,
        RelationTextSignal,
        TemporalEmbeddingSignal,
        TextSimilaritySignal,
        TimeRuleSignal,
    )
}


def register_signal[S: type[Signal]](signal_class: S) -> S:
    """Make `signal_class` available to training and loading in this process, and return it. Usable as a decorator.

    A new definition of the same class, as from a notebook cell that runs again, replaces the old one.

    Raises:
        SettingsError: If it is not a concrete subclass of `Signal`, or its `name` is invalid or taken.
    """
    if not (isinstance(signal_class, type) and issubclass(signal_class, Signal)):
        raise SettingsError(f"A signal must be a subclass of kgc_ray.Signal; got {signal_class!r}.")
    class_path = _format_class_path(signal_class)
    if inspect.isabstract(signal_class):
        raise SettingsError(f"{class_path} must implement {', '.join(sorted(signal_class.__abstractmethods__))}.")
    name = getattr(signal_class, "name", None)
    if not (isinstance(name, str) and _SAFE_NAME.fullmatch(name)):
        raise SettingsError(
            f"{class_path} has name={name!r}. A signal's name is used in file names: it must start with a lower-case "
            "letter and have at most 64 characters from a-z, 0-9, '-' and '_'."
        )
    if _RESERVED_NAME.fullmatch(name):
        raise SettingsError(f"{class_path} has name={name!r}, which is reserved. Choose another name.")
    registered_path = _format_class_path(_SIGNAL_CLASSES.get(name, signal_class))
    if registered_path != class_path:
        raise SettingsError(
            f"{class_path} has name={name!r}, which {registered_path} already has. Choose another name."
        )
    _SIGNAL_CLASSES[name] = signal_class
    return signal_class


def list_signal_names() -> list[str]:
    """Return the sorted names of all signals. A plug-in is imported only if its name is ambiguous, to check it."""
    names = set(_SIGNAL_CLASSES)
    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        if entry_point.name in _SIGNAL_CLASSES:
            _register_entry_point(entry_point)
        names.add(entry_point.name)
    return sorted(names)


def get_signal_class(name: str) -> type[Signal]:
    """Return the signal class called `name`, importing its installed entry point if it is not yet registered.

    `name` may come from a model's files. It is only compared with known names, and never imported as a module path.
    """
    if name not in _SIGNAL_CLASSES:
        for entry_point in entry_points(group=ENTRY_POINT_GROUP, name=name):
            _register_entry_point(entry_point)
    if name not in _SIGNAL_CLASSES:
        raise ModelError(
            f"The model uses the signal {name!r}, which is not registered in this process. If it is a plug-in, install "
            f"the package that declares it in the entry point group {ENTRY_POINT_GROUP!r}, or call "
            "kgc_ray.register_signal before loading the model (`kgc` commands and Serve replicas see only entry "
            "points). Otherwise upgrade kgc-ray."
        )
    return _SIGNAL_CLASSES[name]


def _register_entry_point(entry_point: EntryPoint) -> None:
    subject = f"The {ENTRY_POINT_GROUP} entry point `{entry_point.name} = {entry_point.value}`"
    try:
        signal_class = entry_point.load()
        if getattr(signal_class, "name", entry_point.name) != entry_point.name:
            raise SettingsError(f"Its class has name={signal_class.name!r}, and the two names must be equal.")
        register_signal(signal_class)
    except KgcError as error:
        raise SettingsError(f"{subject} is invalid. {error}") from error
    except Exception as error:  # importing a plug-in can raise anything
        raise SettingsError(
            f"{subject} failed to load ({type(error).__name__}: {error}). Fix or uninstall its package."
        ) from error


def _format_class_path(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"
