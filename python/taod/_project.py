"""A command's own files and requirements, chosen as `taod submit --file` and `--requirements` choose them."""

from __future__ import annotations

import codecs
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ._errors import ApiError, TaodError
from ._http import Server
from ._ignore import Ignored, git
from ._tar import FILE, FOLDER, LINK, Member, in_order, measure, pieces, tar
from ._terminal import progress_bar, remark

MAX_BYTES = 1 << 30
MAX_ENTRIES = 100_000


def send(server: Server, paths: Sequence[Path]) -> dict[str, Any]:
    """Sends the files unless the server has them, and gives a job's `project`."""
    try:
        members = choose(paths)
    except OSError as error:
        raise TaodError(f"cannot read {error.filename}: {error.strerror}") from error
    checksum, size = measure(tar(members))

    def body() -> Iterator[bytes]:
        with progress_bar("Sending the files", size) as bar:
            for piece in pieces(tar(members), 1 << 18):
                yield piece
                bar.update(len(piece))

    try:
        stored = server.get(f"projects/{checksum}")
    except ApiError as error:
        if error.status != 404:
            raise
        stored = None
    stored = stored or server.persist(lambda _: server.call("POST", "projects", data=body()))
    names = [_name_of(path) for path in paths]
    # On a resume or a rerun, the job keeps its other files.
    replaced = {} if "" in names else {"paths": names}
    # The server's word, since a file may have changed after it was measured.
    return {"id": stored["id"], **replaced, **_git_state([path.resolve() for path in paths])}


def choose(paths: Sequence[Path]) -> list[Member]:
    roots = [(path.resolve(strict=True), _name_of(path)) for path in paths]
    chosen: dict[str, Member] = {}
    left_out: list[tuple[str, str]] = []
    for real, name in roots:
        has_files = False
        for member in _walk(real, name, Ignored.at(real if real.is_dir() else real.parent), roots, left_out):
            has_files |= member.kind != FOLDER
            known = chosen.setdefault(member.name, member)
            if known != member and not known.kind == member.kind == FOLDER:
                raise TaodError(f"two different files would both be called {member.name}; rename one")
            if len(chosen) > MAX_ENTRIES:
                raise TaodError(
                    f"a project may hold {MAX_ENTRIES:,} files and folders, and the count ran out in "
                    f"{member.path.parent}; name what the job does not need in .taodignore, and send data with upload()"
                )
        if not has_files:
            raise TaodError(
                f"{real} holds no file to send. If a .gitignore there or above names them, bring them back with a "
                "line such as `!*.py` in .taodignore, or name each in `files`"
            )
    if reasons := [f"{name} ({why})" for name, why in sorted(left_out) if name not in chosen]:
        remark(f"left out {', '.join(reasons[:5])}" + (f", and {len(reasons) - 5} more" if reasons[5:] else ""))
    if sum(member.size for member in chosen.values()) > MAX_BYTES:
        largest = sorted(chosen.values(), key=lambda member: -member.size)[:5]
        raise TaodError(
            "a project may hold 1 GiB. Its largest files are "
            + ", ".join(f"{member.name} ({member.size / 1e6:,.0f} MB)" for member in largest)
            + "; name what the job does not need in .taodignore, and send data with upload()"
        )
    return in_order(chosen.values())


def _name_of(path: Path) -> str:
    """A path below the current folder keeps its place, so that the command can name it as it would here."""
    if path.anchor or ".." in path.parts:
        return "" if path.name == ".." else path.name
    return "/".join(path.parts)


def _walk(
    path: Path, name: str, ignored: Ignored, roots: Sequence[tuple[Path, str]], left_out: list[tuple[str, str]]
) -> Iterator[Member]:
    if path.is_symlink() and os.path.exists(path):
        yield Member(name, path, LINK, link=_link(path, name, roots))
    elif path.is_file():
        yield Member(name, path, FILE, path.stat().st_size, _mode(path))
    elif path.is_dir():
        if name:
            yield Member(name, path, FOLDER)
        for child in path.iterdir():
            child_name, is_link = posixpath.join(name, child.name), child.is_symlink()
            is_folder = not is_link and child.is_dir()
            # A link that is named itself is followed, as a root.
            is_named = is_link and any(child_name == root for _, root in roots)
            if is_named or child.name in (".git", "__pycache__") or ignored.names(child, is_folder):
                continue
            if why := _not_of_the_project(child, child_name):
                left_out.append((child_name, why))
            else:
                yield from _walk(child, child_name, ignored.inside(child) if is_folder else ignored, roots, left_out)
    else:
        left_out.append((name, "neither a file nor a link to one"))


def _not_of_the_project(path: Path, name: str) -> str | None:
    """Why it is left out although no ignore file names it."""

    def holds(child: str) -> bool:
        return os.path.exists(path / child)

    if holds("pyvenv.cfg") or holds("conda-meta"):
        return "a Python environment"
    if path.name in ("taod-data", "admin.key") or holds("taod.db") or (holds("installation") and holds("users")):
        return "a server's own"
    if path.name == "taod-results":
        return "downloaded results"
    return "an earlier run's curves" if name == "status.json" else None


def _link(path: Path, name: str, roots: Sequence[tuple[Path, str]]) -> str:
    target = path.resolve()
    for real, root in roots:
        if target.is_relative_to(real):
            place = posixpath.join("/", root, *target.relative_to(real).parts)
            return posixpath.relpath(place, posixpath.dirname(f"/{name}"))
    raise TaodError(
        f"{name} is a link to {target}, outside the files that are sent. Name it in .taodignore, or add it to `files` "
        "to send what it leads to"
    )


def _mode(path: Path) -> int:
    if os.name != "nt":
        return path.stat().st_mode & 0o777
    # Windows has no executable bit.
    with path.open("rb") as file:
        return 0o755 if file.read(2) == b"#!" else 0o644


def _git_state(paths: Sequence[Path]) -> dict[str, Any]:
    """The commit of the repository that holds the first path, and whether the paths differ from it."""
    folder = paths[0] if paths[0].is_dir() else paths[0].parent
    head = git(folder, "rev-parse", "--show-toplevel", "HEAD")
    if head is None:
        return {}
    root, commit = head.rsplit("\n", 1)
    inside = [str(path) for path in paths if path.is_relative_to(root)]
    status = git(folder, "status", "--porcelain", "--untracked-files=normal", "--", *inside)
    return {"commit": commit, "changed": status != "" or len(inside) < len(paths)}


def requirements(path: Path, depth: int = 0) -> str:
    """The file as one text, which needs no other file of its kind to be sent with it."""
    if path.suffix in (".toml", ".lock", ".yml", ".yaml", ".py"):
        raise TaodError(f"{path} is not a pip requirements file. For a package in this folder, give ['-e .']")
    if depth > 16:
        raise TaodError(f"{path} includes itself with `-r`; remove that line")
    try:
        data = path.read_bytes()
    except OSError as error:
        advice = "" if depth else ". `requirements` is a file's path, or a list such as ['numpy', 'torch>=2']"
        raise TaodError(f"cannot read {path}: {error.strerror}{advice}") from error
    # PowerShell's `pip freeze > FILE` writes UTF-16.
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    whole = ""
    for line in data.decode(encoding, "replace").splitlines():
        bare = re.sub(r"(^|\s)#.*", "", line).strip()
        if "\0" in line or "\ufffd" in bare:
            raise TaodError(f"{path} is not UTF-8 text; save it as that")
        option = re.fullmatch(r"""(--requirement|--constraint|-r|-c)[=\s]*["']?(.+?)["']?""", bare)
        if not option or "://" in bare or "${" in bare:
            whole += f"{line}\n"
        elif option[1] in ("-r", "--requirement"):
            whole += requirements(path.parent / option[2], depth + 1)
        else:
            whole += f"-c {(path.parent / option[2]).as_posix()}\n"
    return whole
