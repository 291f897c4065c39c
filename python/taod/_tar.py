"""A tar that is never stored. It is the same bytes each time it is made, which is what lets an upload resume.

The headers are the command line's to the byte, as those of `tarfile` are not. So a folder has one checksum, and
either client picks up what the other began.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ._errors import TaodError

FILE, LINK, FOLDER = b"\0", b"2", b"5"


class Member(NamedTuple):
    name: str
    path: Path
    kind: bytes = FILE
    size: int = 0
    mode: int = 0o755
    link: str = ""


def in_order(members: Iterable[Member]) -> list[Member]:
    return sorted(members, key=lambda member: _bytes(member.name).split(b"/"))


def tar(members: Iterable[Member]) -> Iterator[bytes]:
    for member in members:
        name, link = _bytes(member.name), _bytes(member.link)
        for kind, text in (b"L", name), (b"K", link):
            if len(text) > 100:
                yield _header(b"././@LongLink", kind, len(text) + 1, 0o644, owner=b"0000000\0" * 2)
                yield text + bytes(512 - len(text) % 512)
        yield _header(name, member.kind, member.size, member.mode, link)
        if member.kind == FILE:
            yield from content(member)
            yield bytes(-member.size % 512)
    yield bytes(1024)


def content(member: Member) -> Iterator[bytes]:
    try:
        with member.path.open("rb") as file:
            left = member.size
            while left:
                chunk = file.read(min(left, 1 << 20))
                if not chunk:
                    raise TaodError(f"cannot read {member.path}: it has shrunk")
                left -= len(chunk)
                yield chunk
    except OSError as error:
        # As an OSError it would pass for a broken connection.
        raise TaodError(f"cannot read {member.path}: {error.strerror}") from error


def measure(stream: Iterable[bytes]) -> tuple[str, int]:
    """Its SHA-256 and its length."""
    digest, size = hashlib.sha256(), 0
    for chunk in stream:
        digest.update(chunk)
        size += len(chunk)
    return digest.hexdigest(), size


def pieces(stream: Iterable[bytes], size: int, skip: int = 0) -> Iterator[bytes]:
    """Its bytes from `skip` on, about `size` at a time."""
    piece = bytearray()
    for chunk in stream:
        piece += chunk[skip:]
        skip = max(skip - len(chunk), 0)
        if len(piece) >= size:
            yield bytes(piece)
            piece.clear()
    if piece:
        yield bytes(piece)


def _bytes(name: str) -> bytes:
    return name.encode("utf-8", "surrogateescape")


def _header(name: bytes, kind: bytes, size: int, mode: int, link: bytes = b"", owner: bytes = bytes(16)) -> bytes:
    short = name if len(name) <= 100 else name[:100].decode("utf-8", "ignore").encode()
    length = b"%011o\0" % size if size < 8**11 else b"\x80" + size.to_bytes(11, "big")
    before = short.ljust(100, b"\0") + b"%07o\0" % mode + owner + length + b"%011o\0" % 0
    after = (kind + link[:100].ljust(100, b"\0") + b"ustar  \0").ljust(356, b"\0")
    return before + b"%07o\0" % sum(before + b" " * 8 + after) + after
