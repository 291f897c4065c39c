"""Filling a dataset. The server keeps an unfinished upload under its checksum, so any later call goes on from there."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from . import _tar
from ._errors import ApiError, TaodError, Unreachable
from ._http import Outage, Server
from ._terminal import progress_bar, remark

ARCHIVE = re.compile(r"(?<=.)\.(zip|tgz|tar(\.(gz|bz2|xz|zst))?)$", re.IGNORECASE)
# What a broken connection costs at most.
PIECE_BYTES = 4 << 20


class Source:
    """An archive as it is, or else a folder or a file as a tar. Links are followed."""

    def __init__(self, path: Path, left_out: Collection[str]) -> None:
        self.path = path
        own_name = Path(os.path.abspath(path)).name or "data"
        try:
            self._members = _tar.in_order(_files(path, own_name, left_out, ()))
        except OSError as error:
            raise TaodError(f"cannot read {error.filename}: {error.strerror}") from error
        if not self._members:
            raise TaodError(f"{path} holds no files; give a folder with data, or a zip or tar archive")
        stem = ARCHIVE.sub("", own_name)
        self._is_archive = path.is_file() and stem != own_name
        self.name = own_name if path.is_dir() else stem if self._is_archive else path.stem
        with progress_bar("Reading", sum(member.size for member in self._members)) as bar:
            self.checksum, self.size = _tar.measure(_counted(self._stream(), bar))

    def _stream(self) -> Iterator[bytes]:
        return _tar.content(self._members[0]) if self._is_archive else _tar.tar(self._members)

    def send(self, server: Server, dataset: str, **options: Any) -> Any:
        """Gives the dataset, with the counts of what has changed."""
        route = f"datasets/{dataset}/uploads/{self.checksum}"
        # The whole path, since `monday/images` and `tuesday/images` are two folders.
        if self._is_archive or self.path.is_dir():
            options["from"] = self.path.resolve().as_posix()

        def attempt(outage: Outage) -> Any:
            progress = server.call("GET", route, options)
            offset = progress["received"]
            if not progress["done"]:
                if offset:
                    remark(f"resuming after {offset:,} of {self.size:,} bytes")
                with progress_bar("Uploading", self.size, initial=offset) as bar:
                    for piece in _tar.pieces(self._stream(), PIECE_BYTES, skip=offset):
                        server.call("PUT", route, {"offset": offset, "size": self.size}, data=piece)
                        offset += len(piece)
                        bar.update(len(piece))
                        outage.end()
            return server.call("POST", route, options, timeout=None)

        return server.persist(attempt)

    def send_to_new(self, server: Server, dataset: str, **options: Any) -> Any:
        """As `send`, but a refusal leaves no empty dataset behind."""
        try:
            return self.send(server, dataset, **options)
        except TaodError as error:
            with contextlib.suppress(ApiError):
                if not isinstance(error, Unreachable) and server.get(f"datasets/{dataset}")["state"] == "empty":
                    server.change("DELETE", f"datasets/{dataset}")
            raise


def _counted(stream: Iterator[bytes], bar: Any) -> Iterator[bytes]:
    for chunk in stream:
        bar.update(len(chunk))
        yield chunk


def _files(path: Path, name: str, left_out: Collection[str], above: tuple[Path, ...]) -> Iterator[_tar.Member]:
    status = path.stat()
    if path.is_file():
        yield _tar.Member(name, path, size=status.st_size, mode=0o755 if status.st_mode & 0o100 else 0o644)
    elif path.is_dir():
        real = path.resolve()
        if real in above:
            raise TaodError(f"{path} is a link to a folder above it; remove it")
        for child in path.iterdir():
            if child.name not in left_out:
                yield from _files(child, f"{name}/{child.name}", left_out, (*above, real))
