"""The shared token: proved by challenge in both directions, and never sent."""

from __future__ import annotations

import hmac
import os
import secrets

NONCE_BYTES = 16


def find_token(token: str | bytes | None) -> bytes | None:
    """Text loses what the file that it came from may add: a byte order mark, and white space."""
    if token is None and not (token := os.environ.get("STATELESS_PG_TOKEN")):
        return None
    if not isinstance(token, str | bytes):
        raise TypeError(f"a token is a str or bytes, not a {type(token).__name__}")
    if isinstance(token, str):
        token = os.fsencode(token.removeprefix("\ufeff").strip())
    if not token:
        raise ValueError("a token cannot be empty or blank; give none to go without one")
    return token


def new_nonce() -> bytes:
    return secrets.token_bytes(NONCE_BYTES)


def proof(token: bytes | None, role: str, server_nonce: bytes, member_nonce: bytes) -> bytes:
    """Empty without a token. The role keeps one side's proof from serving as the other's."""
    if token is None:
        return b""
    return hmac.digest(token, role.encode() + b"\0" + server_nonce + member_nonce, "sha256")


def signing_key(token: bytes | None, group_id: str) -> bytes | None:
    return token and hmac.digest(token, b"objects\0" + group_id.encode(), "sha256")
