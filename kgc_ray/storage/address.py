"""Object store addresses: parsing them, and formatting them again. An accepted address holds no secret."""

import os
import re
from dataclasses import dataclass
from urllib.parse import parse_qsl, quote, unquote

from pyarrow import fs

from kgc_ray.errors import InputError

_AZURE_SCHEMES = ("abfs", "abfss")
_SAS_TOKEN_VARIABLE = "AZURE_STORAGE_SAS_TOKEN"
_CREDENTIAL_ADVICE = {
    "s3": "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY instead.",
    "gs": "Set GOOGLE_APPLICATION_CREDENTIALS instead.",
    **dict.fromkeys(_AZURE_SCHEMES, f"Remove it, and set {_SAS_TOKEN_VARIABLE} to a SAS token's whole query string."),
}
_SECRET_PARAMETER = re.compile(r"^sig$|signature|secret|token|passw|key(_?id)?$|credentials?$", re.IGNORECASE)
_PASSWORD = re.compile(r"[^/:@]*:[^@]*@")  # `user:password@`, where the password may contain `/`


@dataclass(frozen=True)
class Address:
    """The parts of an address that Arrow's path omits, such as an Azure account."""

    origin: str  # `scheme://authority`
    path_prefix: str  # the start of Arrow's path that the authority supplies: a bucket, a container or nothing
    query: str  # with its `?`, or empty

    def format_path(self, path: str) -> str:
        """Return the address that `parse_address` resolves to the Arrow path `path`."""
        relative_path = quote(path.removeprefix(self.path_prefix).lstrip("/"), safe="/!$&'()*+,;=:@")
        return f"{self.origin}/{relative_path}".removesuffix("/") + self.query


def parse_address(location: str) -> tuple[fs.FileSystem, str, Address]:
    """Return the file system, the Arrow path and the `Address` of `location`.

    Raises `InputError` if Arrow cannot open it, or if it holds a secret: addresses appear in logs, manifests and Ray's
    job list.
    """
    base, separator, query = location.partition("?")
    scheme, _, remainder = base.partition("://")
    authority, _, uri_path = remainder.partition("/")
    _reject_secrets(scheme, base, query)
    uri = location
    if scheme in _AZURE_SCHEMES and (sas_token := os.environ.get(_SAS_TOKEN_VARIABLE, "").lstrip("?")):
        uri += ("&" if separator else "?") + sas_token
    try:
        filesystem, path = fs.FileSystem.from_uri(uri)
    except (OSError, ValueError, ImportError) as error:
        # Arrow's message may quote the URI, whose user name or query may be a secret in a form not recognized here.
        redacted = f"{scheme}://{authority.rpartition('@')[2]}/{uri_path}"
        raise InputError(f"Cannot open {redacted}: {str(error).replace(uri, redacted)}") from None
    if not path.strip("/") and filesystem.type_name in ("s3", "gcs", "abfs"):
        raise InputError(f"The address {base} names no bucket or container. Add one, as in s3://BUCKET/model.")
    path = path.rstrip("/")
    path_prefix = path.removesuffix(unquote(uri_path.partition("#")[0]).strip("/")).rstrip("/")
    return filesystem, path, Address(f"{scheme}://{authority}", path_prefix, separator + query)


def _reject_secrets(scheme: str, base: str, query: str) -> None:
    secret_names = [
        f"the parameter {name}="
        for name, value in parse_qsl(query)
        if _SECRET_PARAMETER.search(name) or "@" in value
        if name != "impersonate_service_account"
    ]
    if _PASSWORD.match(base.partition("://")[2]):
        secret_names.append("a key before the @")
    if secret_names:
        advice = _CREDENTIAL_ADVICE.get(scheme, "Pass credentials through environment variables instead.")
        raise InputError(f"An address may hold no secret, and this {scheme}:// address has {secret_names[0]}. {advice}")
