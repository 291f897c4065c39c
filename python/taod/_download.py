"""Saving files. One takes its name only when it is whole, and an unfinished one is continued by range."""

from __future__ import annotations

import errno
import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from ._errors import ApiError, TaodError, Unreachable
from ._http import Outage, Server, chunks
from ._terminal import progress_bar, remark

# For a file that is another version each time.
TRIES = 4
# Reasons for which the server skips something that holds no data of its own.
NO_LOSS = ("outside-link", "broken-link", "repeating-link", "special-file")
NOT_ON_WINDOWS = re.compile(r'[\\:*?"<>|\x00-\x1f]|[. ]$|^(con|prn|aux|nul|com\d|lpt\d) *(\.|$)', re.IGNORECASE)


def download(server: Server, owner: str, folder: Path, paths: Sequence[str]) -> Path:
    """`owner` is the route of a job or a dataset."""
    listing = server.get(f"{owner}/files")
    entries = listing["files"] + listing["skipped"]
    wanted = {entry["path"] for entry in entries} if not paths else set()
    for path in paths:
        start = path.removeprefix("./").rstrip("/") + "/"
        found = {entry["path"] for entry in entries if f"{entry['path']}/".startswith(start)}
        if not found:
            raise TaodError(f"there is no file or folder {path!r}; files() lists what there is")
        wanted |= found
    lost = []
    for entry in listing["skipped"]:
        if entry["path"] in wanted and entry["reason"] in NO_LOSS:
            remark(f"skipped {entry['path']!r}: {entry['message']}")
        elif entry["path"] in wanted:
            lost.append(f"{entry['path']!r}: {entry['message']}")
    save(server, owner, folder, {file["path"]: file for file in listing["files"] if file["path"] in wanted}, lost)
    return folder


def download_file(server: Server, owner: str, path: str, target: Path) -> Path:
    files = {file["path"]: file for file in server.get(f"{owner}/files")["files"]}
    if path not in files:
        raise TaodError(f"there is no file {path!r}; files() lists what there is")
    save(server, owner, target.parent, {target.name: files[path]})
    return target


def save(server: Server, owner: str, folder: Path, files: Mapping[str, Any], lost: Sequence[str] = ()) -> None:
    """`files` are entries of a listing, by their names in `folder`. One that fails does not stop the others."""
    lost = list(lost)
    folder.mkdir(parents=True, exist_ok=True)
    with progress_bar("Downloading", sum(file["size"] for file in files.values())) as bar:
        for name, file in files.items():
            done = bar.n
            try:
                target = local_path(folder, name)
                if not is_current(target, file):
                    _fetch(server, f"{owner}/files/{file['path']}", file, target, bar)
            except (TaodError, OSError) as error:
                if isinstance(error, Unreachable) or getattr(error, "errno", None) == errno.ENOSPC:
                    raise
                lost.append(f"{name!r}: {error}")
            bar.update(done + file["size"] - bar.n)
    if lost:
        raise TaodError("\n  ".join([f"{len(lost)} file(s) could not be downloaded; the rest are saved:", *lost[:20]]))


def local_path(folder: Path, name: str) -> Path:
    """A job names its own files, and they must stay inside the folder on every system."""
    parts = name.split("/")
    if any(part in ("", ".", "..") or (os.name == "nt" and NOT_ON_WINDOWS.search(part)) for part in parts):
        raise TaodError("this system cannot give a file that name")
    return folder.joinpath(*parts)


def is_current(target: Path, file: Mapping[str, Any]) -> bool:
    return (
        target.is_file() and target.stat().st_size == file["size"] and abs(target.stat().st_mtime - _time(file)) < 1e-4
    )


def _time(file: Mapping[str, Any]) -> float:
    return datetime.fromisoformat(file["modified_at"].replace("Z", "+00:00")).timestamp()


def _fetch(server: Server, route: str, file: Mapping[str, Any], target: Path, bar: Any) -> None:
    # Not the file's own name with a suffix, which might be too long or be another file's.
    partial = target.with_name(f".taod-{hashlib.sha256(file['path'].encode()).hexdigest()[:16]}.part")
    version_file = partial.with_suffix(".etag")
    done, setbacks = bar.n, 0

    def attempt(outage: Outage) -> None:
        nonlocal setbacks
        if setbacks > TRIES:
            raise TaodError("the job keeps writing it anew; download it once the job has stopped")
        known = version_file.read_text("ascii") if version_file.exists() and partial.exists() else ""
        # The last byte is asked for again, so that the range is never empty.
        offset = max(partial.stat().st_size - 1, 0) if known else 0
        try:
            response = server.send(
                "GET", route, headers={"Range": f"bytes={offset}-", "If-Range": known} if offset else {}
            )
        except ApiError as error:
            if error.status != 409:
                raise
            setbacks += 1
            raise Unreachable(str(error)) from None
        version = response.headers.get("ETag", "")
        setbacks += known not in ("", version)
        offset = offset if response.status_code == 206 else 0
        bar.update(done + offset - bar.n)
        with response, partial.open("r+b" if offset else "wb") as out:
            out.seek(offset)
            version_file.write_text(version, "ascii")
            for chunk in chunks(response):
                out.write(chunk)
                bar.update(len(chunk))
                outage.end()

    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        server.persist(attempt)
    except TaodError as error:
        if not isinstance(error, Unreachable):
            partial.unlink(missing_ok=True)
            version_file.unlink(missing_ok=True)
        raise
    os.utime(partial, (_time(file), _time(file)))
    if file["executable"]:
        # For whoever the umask lets read it.
        mode = partial.stat().st_mode
        partial.chmod(mode | (mode & 0o444) >> 2)
    partial.replace(target)
    version_file.unlink()
