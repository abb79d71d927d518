"""Find the facts missing from a knowledge graph."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kgc_ray.errors import KgcError

if TYPE_CHECKING:
    from kgc_ray.graph.facts import NEW_ENTITY, Facts, Queries
    from kgc_ray.graph.graph import Graph
    from kgc_ray.inference.audit.schemas import FactCorrection, PairCorrection
    from kgc_ray.inference.ranker import Ranker
    from kgc_ray.io.load import load_graph
    from kgc_ray.models.fused.signals import register_signal
    from kgc_ray.pipeline.collect import collect
    from kgc_ray.pipeline.enrich import enrich
    from kgc_ray.pipeline.export import export
    from kgc_ray.pipeline.load_model import load_model
    from kgc_ray.pipeline.train import train
    from kgc_ray.pipeline.tune import tune
    from kgc_ray.pipeline.update import update
    from kgc_ray.report.page import write_report
    from kgc_ray.scorer import EvidencePath
    from kgc_ray.serve.agents.server import create_mcp_server
    from kgc_ray.signals.base import FitContext, Signal, SignalOutput, gather_candidates, map_relation_indices

__version__ = "0.1.0"
__all__ = [
    "NEW_ENTITY",
    "EvidencePath",
    "FactCorrection",
    "Facts",
    "FitContext",
    "Graph",
    "KgcError",
    "PairCorrection",
    "Queries",
    "Ranker",
    "Signal",
    "SignalOutput",
    "collect",
    "create_mcp_server",
    "enrich",
    "export",
    "gather_candidates",
    "load_graph",
    "load_model",
    "map_relation_indices",
    "register_signal",
    "train",
    "tune",
    "update",
    "write_report",
]

# The module of each export. It is imported on first use, because importing torch takes seconds.
_EXPORT_MODULES = {
    "EvidencePath": "scorer",
    "FactCorrection": "inference.audit.schemas",
    "Facts": "graph.facts",
    "FitContext": "signals.base",
    "Graph": "graph.graph",
    "NEW_ENTITY": "graph.facts",
    "PairCorrection": "inference.audit.schemas",
    "Queries": "graph.facts",
    "Ranker": "inference.ranker",
    "Signal": "signals.base",
    "SignalOutput": "signals.base",
    "collect": "pipeline.collect",
    "create_mcp_server": "serve.agents.server",
    "enrich": "pipeline.enrich",
    "export": "pipeline.export",
    "gather_candidates": "signals.base",
    "load_graph": "io.load",
    "load_model": "pipeline.load_model",
    "map_relation_indices": "signals.base",
    "register_signal": "models.fused.signals",
    "train": "pipeline.train",
    "tune": "pipeline.tune",
    "update": "pipeline.update",
    "write_report": "report.page",
}


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'kgc_ray' has no attribute {name!r}")
    return getattr(import_module(f"kgc_ray.{_EXPORT_MODULES[name]}"), name)
