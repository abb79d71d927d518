"""The part of a response cache that belongs to one model on one server.

Each server has a subdirectory, named by a hash of its `Endpoint.identity`, with a marker file for each model that it
has served. `vllm:` and `hf:` load the same weights for a name, so they count as one server. Records outside those
subdirectories are unscoped: they name no server, and belong to the first one that is registered for their model.
"""

import hashlib
from collections.abc import Iterable

from kgc_ray.errors import LlmError
from kgc_ray.llm.backend import TRUNCATED_ERROR
from kgc_ray.llm.cache import Record, ResponseCache, initialize_cache, list_cache_files, read_record_files
from kgc_ray.llm.endpoint import Endpoint
from kgc_ray.llm.settings import LlmConfig
from kgc_ray.progress import log
from kgc_ray.storage import Directory

_SCOPE_PREFIX = "server-"
_LOCAL_SCOPE = f"{_SCOPE_PREFIX}local"


class CacheScope:
    """Reads the records of `llm` from the cache `root` into `responses`. New records go below `directory`.

    Only the `register` methods write.
    """

    def __init__(self, root: Directory, llm: LlmConfig) -> None:
        self._root = root
        self._llm = llm
        self._marker = f"model-{_hash_name(llm.model)}.json"
        file_names = list_cache_files(root)
        registered = [name.partition("/")[0] for name in file_names if name.partition("/")[2] == self._marker]
        scope = _get_scope_name(llm, registered)
        self.directory = root / scope
        self._is_registered = scope in registered
        self._owns_unscoped = not registered
        if self._is_registered:
            self._owns_unscoped = bool(self.directory.read_json(self._marker).get("owns_unscoped_records"))
        elif registered:
            log.info(
                f"The responses of {llm.model} in {root}/{registered[0]} came from another server and are not reused. "
                f"If that server has only moved, rename the directory to {scope}."
            )
        self.responses = ResponseCache.from_records(
            read_record_files(root, [n for n in file_names if n.startswith(f"{scope}/")])
        )
        if self._owns_unscoped:
            unscoped_names = [name for name in file_names if not name.startswith(_SCOPE_PREFIX)]
            self.responses.add(self._remove_obsolete_failures(read_record_files(root, unscoped_names)))

    def register(self) -> None:
        """Record that this server serves the model. Call it only once that is certain: a typo must claim no records."""
        if not self._is_registered:
            initialize_cache(self._root)
            marker = {"model": self._llm.model, "owns_unscoped_records": self._owns_unscoped}
            self.directory.write_json(self._marker, marker)
            self._is_registered = True

    def register_if_reachable(self) -> None:
        """Register a server whose cached responses are in use, if it is local or returns a model list."""
        if self._is_registered or not self.responses.values:
            return
        from kgc_ray.llm.connection import Connection

        try:
            is_reachable = not self._llm.is_server or bool(Connection(self._llm).fetch_models())
        except LlmError:
            return  # a run that the cache fully answers needs no server
        if is_reachable:
            self.register()

    def _remove_obsolete_failures(self, records: Iterable[Record]) -> Iterable[Record]:
        """Unscoped requests to a server allowed no reasoning tokens, so their truncations use up no attempt."""
        return (record for record in records if not self._llm.is_server or record["error"] != TRUNCATED_ERROR)


def _get_scope_name(llm: LlmConfig, registered: list[str]) -> str:
    if not llm.is_server:
        return _LOCAL_SCOPE
    if llm.url:
        return _SCOPE_PREFIX + _hash_name(Endpoint.from_url(llm.url).identity)
    servers = [scope for scope in registered if scope != _LOCAL_SCOPE]
    if len(servers) > 1:
        raise LlmError(f"The cache has responses of {llm.model} from {len(servers)} servers. Name one with --llm-url.")
    # The unknown scope is never written to, because no request is sent without a URL.
    return servers[0] if servers else f"{_SCOPE_PREFIX}unknown"


def _hash_name(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:16]
