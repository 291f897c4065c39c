"""Finding the server, asking it, and asking again while it is away."""

from __future__ import annotations

import contextlib
import ipaddress
import json
import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit

import requests

from ._errors import ApiError, TaodError, Unreachable
from ._terminal import printable, remark

T = TypeVar("T")
CONNECT_SECONDS = 15
REPLY_SECONDS = 300


class Server:
    def __init__(self, url: str | None, key: str | None, retry_seconds: float | None) -> None:
        url = url or os.environ.get("TAOD_URL") or "http://127.0.0.1:8470"
        self.url = (url if "://" in url else f"http://{url}").rstrip("/")
        parts = urlsplit(self.url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise TaodError(f"TAOD_URL is {url!r}; it should be like http://host:8470")
        is_local = _is_loopback(parts.hostname)
        key = (key or os.environ.get("TAOD_KEY") or (_saved_admin_key() if is_local else "")).strip()
        if not key:
            raise TaodError("no key: set TAOD_KEY. A new server saves its admin's key as taod-data/admin.key")
        if not (key.isascii() and key.isprintable()):
            raise TaodError("TAOD_KEY holds characters that no key has; copy it again")
        self._key = key
        self.retry_seconds = (
            float(os.environ.get("TAOD_RETRY_SECONDS", 600)) if retry_seconds is None else retry_seconds
        )
        self.has_answered = False
        self._session = requests.Session()
        # No proxy can reach this machine's loopback address.
        self._session.trust_env = not is_local

    def _sign(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        # As `auth` rather than as a header, which an entry in ~/.netrc would replace.
        request.headers["Authorization"] = f"Bearer {self._key}"
        return request

    def send(
        self,
        method: str,
        path: str,
        query: Mapping[str, Any] | None = None,
        data: bytes | Iterable[bytes] | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float | None = REPLY_SECONDS,
    ) -> requests.Response:
        """Sends once, and leaves the reply's body to be read. `path` is below /taod/v1, and is escaped here."""
        words = {key: json.dumps(value) if isinstance(value, bool) else value for key, value in (query or {}).items()}
        try:
            response = self._session.request(
                method,
                f"{self.url}/taod/v1/{quote(path.lstrip('/'))}",
                params=words,
                data=data,
                headers={"Accept-Encoding": "identity", **(headers or {})},
                auth=self._sign,
                timeout=(CONNECT_SECONDS, timeout),  # type: ignore[arg-type,unused-ignore]
                verify=os.environ.get("SSL_CERT_FILE") or True,
                allow_redirects=False,
                stream=True,
            )
        except requests.RequestException as error:
            advice = "" if self.has_answered else ". Start a server with `taod serve`, or set TAOD_URL to yours"
            raise Unreachable(f"cannot reach {self.url}: {_root_cause(error)}{advice}") from None
        self.has_answered = True
        if response.status_code >= 300:
            raise self._refusal(response)
        return response

    def _refusal(self, response: requests.Response) -> TaodError:
        status = response.status_code
        try:
            error = json.loads(b"".join(chunks(response)))["error"]
            message, code = printable(error["message"]), error["code"]
        except (ValueError, LookupError, TypeError):
            message, code = f"{self.url} answered {status}, and not as taod would; check TAOD_URL", ""
        if status in (502, 503, 504):
            return Unreachable(message if code else f"{self.url} answered {status}")
        return ApiError(f"{message}; check TAOD_KEY" if status == 401 else message, status, code)

    def call(self, method: str, path: str, query: Mapping[str, Any] | None = None, **options: Any) -> Any:
        """Sends once, and reads the reply."""
        body = b"".join(chunks(self.send(method, path, query, **options)))
        try:
            return json.loads(body or "null")
        except ValueError:
            raise TaodError(f"{self.url} did not answer with JSON; check TAOD_URL") from None

    def get(self, path: str, /, **query: Any) -> Any:
        return self.persist(lambda _: self.call("GET", path, query))

    def change(self, method: str, path: str, body: Any = None, /, **query: Any) -> Any:
        """Sent once, since doing it twice may not be the same as doing it once."""
        return self.call(method, path, query, data=None if body is None else _encoded(body))

    def create_job(self, path: str, request: Mapping[str, Any]) -> Any:
        """Repeated until it is answered. The key makes all the tries one job."""
        data, headers = _encoded(request), {"Idempotency-Key": str(uuid.uuid4())}
        return self.persist(lambda _: self.call("POST", path, data=data, headers=headers))

    def persist(self, attempt: Callable[[Outage], T]) -> T:
        outage = Outage(self)
        while True:
            try:
                return attempt(outage)
            except Unreachable as error:
                outage.wait_out(error)


class Outage:
    """The time for which one piece of work has got nowhere."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._since = 0.0
        self._tries = 0

    def end(self) -> None:
        self._tries = 0

    def wait_out(self, error: Unreachable) -> None:
        """Pauses before the next try, or gives up."""
        if not self._server.has_answered:
            raise error
        if self._tries == 0:
            self._since = time.monotonic()
        if time.monotonic() - self._since >= self._server.retry_seconds:
            raise Unreachable(f"gave up after {self._server.retry_seconds:g} seconds: {error}") from None
        if self._tries == 3:
            remark(f"interrupted ({error}); trying again")
        time.sleep(min(0.1 * 2 ** min(self._tries, 6), 5))
        self._tries += 1


def chunks(response: requests.Response) -> Iterator[bytes]:
    """A reply's body, as it comes."""
    with response:
        missing = int(response.headers.get("Content-Length", 0))
        try:
            for chunk in response.iter_content(1 << 16):
                missing -= len(chunk)
                yield chunk
        except requests.RequestException as error:
            raise Unreachable(f"the reply broke off: {_root_cause(error)}") from None
        # urllib3 1 does not notice.
        if missing > 0:
            raise Unreachable("the reply broke off")


def plain(body: Any) -> Any:
    """As the server will see it."""
    return json.loads(_encoded(body))


def _encoded(body: Any) -> bytes:
    def simpler(value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        # NumPy's numbers and arrays, and then jobs, datasets and models.
        if hasattr(value, "tolist"):
            return value.tolist()
        if hasattr(value, "id"):
            return value.id
        raise TypeError(f"{value!r} cannot be sent as JSON")

    return json.dumps(body, default=simpler, allow_nan=False).encode()


def _root_cause(error: BaseException) -> str:
    while cause := error.__cause__ or error.__context__:
        error = cause
    return str(error)


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _saved_admin_key() -> str:
    folder = os.environ.get("TAOD_STATE_DIR") or os.environ.get("TAOD_DATA_DIR") or "taod-data"
    with contextlib.suppress(OSError):
        return Path(folder, "admin.key").read_text(encoding="utf-8")
    return ""
