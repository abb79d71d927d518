"""Errors that a user can fix. The CLI prints them without a traceback, and the server maps them to status codes."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

# The value of a query parameter such as `sig=`, or the password in `scheme://user:password@host`.
_ADDRESS_SECRET = re.compile(
    r"([?&][\w-]*(?:sig|signature|token|secret|key|password)=)[^&\s'\"]+|(\w:/{1,2}[^/\s:@]*:)[^\s@]+(?=@)",
    re.IGNORECASE,
)


class KgcError(Exception):
    """The base class. Its message states the problem and the fix. Secrets in any quoted address are redacted."""

    def __str__(self) -> str:
        return _ADDRESS_SECRET.sub(r"\1\2***", super().__str__())


class InputError(KgcError):
    """A file is missing, unreadable or malformed."""


class QueryError(KgcError):
    """A query is malformed, or names something unknown or ambiguous."""


class SettingsError(KgcError):
    """An option, setting or recipe is invalid."""


class ModelError(KgcError):
    """A model cannot be loaded, written or trained."""


class LlmError(KgcError):
    """An LLM cannot be reached or loaded."""


class ClusterError(KgcError):
    """Ray cannot be reached, or lacks the resources that the job needs."""


class StorageError(KgcError):
    """A directory cannot be written, or has the format of a newer release."""


class OverloadError(KgcError):
    """The server's request queue is full."""


@contextmanager
def prefix_query_errors(field: str) -> Iterator[None]:
    """Prefix the message of any `QueryError` raised in the block with the name `field`."""
    try:
        yield
    except QueryError as error:
        raise QueryError(f"{field}: {error}") from None
