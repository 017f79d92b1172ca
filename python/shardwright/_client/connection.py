"""From the keywords that say which server to call, and how, to the binary's flags.

The binary is the only client. So gRPC, whose state does not survive a fork, is never loaded into a
trainer, which forks its data loaders.
"""

import os
import re
from typing import Any

from shardwright._client.binary import Argument, Secret
from shardwright._client.flags import to_flags
from shardwright._errors import BadInputError

_TLS = ("tls_ca", "tls_cert", "tls_key", "tls_server_name")
_FILES = ("tls_ca", "tls_cert", "tls_key", "token_file")
_ALL = (
    "server",
    "timeout",
    "retries",
    "tls",
    *_TLS,
    "token",
    "token_file",
    "allow_plaintext_token",
)


def take_flags(verb: str, options: dict[str, Any]) -> list[Argument]:
    """Removes those keywords from `options`. --server comes first; local work has no flags."""
    given = {name: value for name in _ALL if (value := options.pop(name, None)) is not None}
    if "server" not in given:
        if unused := [name for name, value in given.items() if value is not False]:
            hint = "; time_limit bounds a local search" if unused[0] == "timeout" else ""
            raise BadInputError(f"{unused[0]} is for a call to a server{hint}")
        return []
    for name in _FILES:
        if name in given:
            _check_file(name, given[name])
    implying = [name for name in _TLS if name in given]
    if implying and not given.get("tls", True):
        raise BadInputError(f"tls is off, but {implying[0]} needs it")
    if implying or given.get("tls"):
        import ssl

        given.setdefault("tls_ca", ssl.get_default_verify_paths().cafile)
    given["allow_plaintext_token"] = given.get("allow_plaintext_token") is True
    if "token" in given:
        if "token_file" in given:
            raise BadInputError("give token or token_file, not both")
        given["token_file"] = Secret("token", _checked_token(given.pop("token")))
    return to_flags(verb, given)


def _check_file(name: str, path: Any) -> None:
    """What names no file is not shown or passed on, since it may be the secret itself."""
    if not isinstance(path, str | os.PathLike):
        raise BadInputError(f"{name} is a {type(path).__name__}; give a file's path")
    if not os.path.exists(path):
        raise BadInputError(f"{name}: cannot read the file: there is none at that path")


def _checked_token(token: Any) -> str:
    if not isinstance(token, str):
        raise BadInputError(f"token is a {type(token).__name__}; give text")
    if not token.strip():
        raise BadInputError("token holds no token")
    if not re.fullmatch(r"[!-~]+", token.strip()):
        raise BadInputError("token: a token has only printable ASCII characters, and no spaces")
    return token
