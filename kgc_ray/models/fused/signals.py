"""The signal registry, complete with the signals that wrap other methods' models.

`kgc_ray.signals` cannot import those models, so their modules call `register_signal` when they are imported here.
"""

import kgc_ray.models.cosign.signal
import kgc_ray.models.kermit.signal  # noqa: F401
from kgc_ray.signals.registry import get_signal_class, list_signal_names, register_signal

__all__ = ["get_signal_class", "list_signal_names", "register_signal"]
