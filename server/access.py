"""Decides who may call: it checks the Host, the Origin and the API key before any route runs."""

import hashlib
import hmac
import ipaddress
import re
import socket
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from longdraft.server.errors import ApiError

HEALTH_PATHS = "/health", "/v1/health"
KEY_DIGEST = "longdraft.key_digest"  # in a request's scope: the hash of its API key, or None

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:\[\]]+))(?::[0-9]+)?")
_LOOPBACK_ORIGIN = r"https?://(localhost|127\.0\.0\.1|\[::1\])(:[0-9]+)?"


def is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def names_of_this_machine() -> set[str]:
    name = socket.gethostname().lower()
    short = name.partition(".")[0]
    return {name, short, f"{short}.local", socket.getfqdn().lower()}


@dataclass(frozen=True)
class Access:
    keys: list[str]
    origins: list[str]  # of the web pages that may call. "localhost" stands for any port on loopback.
    hosts: list[str] | None  # the names beside loopback's that clients may use. None allows any.
    admits_addresses: bool = False  # whether clients may also use any IP address, which no web page can rebind

    def admits(self, name: str) -> bool:
        """Whether a request may have this name in its Host header."""
        if self.hosts is None or is_loopback(name) or name in self.hosts:
            return True
        return self.admits_addresses and _is_address(name)

    def guarding(self, app: ASGIApp) -> ASGIApp:
        """A preflight request has no key, so CORS stands between the two checks."""
        with_cors = CORSMiddleware(
            _KeyCheck(app, self.keys),
            allow_origins=self.origins,
            allow_origin_regex=_LOOPBACK_ORIGIN if "localhost" in self.origins else None,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
        )
        return _CallerCheck(with_cors, self)


class _CallerCheck:
    """A web page can post to loopback with no preflight, and can reach it under its own name by DNS rebinding."""

    def __init__(self, app: CORSMiddleware, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope))
        app = ApiError(403, refusal).response(scope["path"]) if refusal else self._app
        await app(scope, receive, send)

    def _refusal(self, headers: Headers) -> str | None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        match = _HOST.fullmatch(host)
        name = (match[1] or match[2]) if match else ""
        if not self._access.admits(name):
            return "This Host is not allowed. Start the server with that name in --allowed-hosts."
        if origin is not None and origin != f"http://{host}" and not self._app.is_allowed_origin(origin):
            return "This Origin is not allowed. Name it in --cors-origins."
        if origin is None and headers.get("sec-fetch-site") == "cross-site":  # as an image or a link on a page sends
            return "A request from another site needs an Origin that --cors-origins names."
        return None


class _KeyCheck:
    def __init__(self, app: ASGIApp, keys: list[str]) -> None:
        self._app = app
        self._digests = [hashlib.sha256(key.encode(errors="surrogateescape")).digest() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, scope[KEY_DIGEST] = self._app, self._key_digest(Headers(scope=scope))
        if self._digests and scope["path"] not in HEALTH_PATHS and scope[KEY_DIGEST] is None:
            app = ApiError(401, "The API key is missing or wrong.").response(scope["path"])
        await app(scope, receive, send)

    def _key_digest(self, headers: Headers) -> str | None:
        """Digests have one length, and all are compared, so the time tells nothing about a key."""
        bearer = re.sub(r"(?i)^bearer +", "", headers.get("authorization", ""))
        given = [hashlib.sha256(key.encode("latin-1")).digest() for key in (bearer, headers.get("x-api-key", ""))]
        matches = [hmac.compare_digest(each, digest) for each in given for digest in self._digests]
        return self._digests[matches.index(True) % len(self._digests)].hex() if any(matches) else None
