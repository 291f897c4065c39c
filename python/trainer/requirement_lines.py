"""Reads a user's requirements far enough to know all that an environment made from them depends on."""

from __future__ import annotations

import codecs
import hashlib
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from errors import TrainerError

MAX_DEPTH = 16
ARCHIVES = (".whl", ".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
PATH_OPTION = re.compile(r"(-[rcf]|--requirement|--constraint|--find-links)[\s=]*[\"']?(.+?)[\"']?")
REQUIREMENT = re.compile(
    r"(?P<editable>(-e|--editable)[\s=]*)?([\w.-]+(?P<named_extras>\[.*?\])?\s*@\s*)?"
    r"[\"']?(?P<place>.*?)(#\S*)?(?P<extras>\[.*?\])?[\"']?(?P<tail>\s*;.*|\s+--.*)?"
)


@dataclass
class Requirements:
    packages: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    # Lines such as --extra-index-url.
    options: list[str] = field(default_factory=list)
    find_links: list[Path] = field(default_factory=list)
    # Packages in the job's own folders, with their extras. They are code that changes, and are never cached.
    folders: list[tuple[Path, set[str]]] = field(default_factory=list)
    # A checksum of each file or folder of wheels that is named.
    contents: dict[Path, str] = field(default_factory=dict)

    def identity(self) -> str:
        """The same for any job that would get the same packages, wherever its folder is."""
        parts = [*sorted(self.packages), "", *sorted(self.constraints), "", *self.options, *map(str, self.find_links)]
        text = os.path.expandvars("\n".join(parts))
        for path in sorted(self.contents, key=lambda path: -len(str(path))):
            text = text.replace(str(path), self.contents[path])
        return text

    def add_file(self, file: Path, base: Path, into: list[str], depth: int = 0) -> None:
        """Other requirement files are found from `base`, and packages from the working folder, as pip finds them."""
        if depth > MAX_DEPTH:
            raise TrainerError(f"{file.name} includes itself")
        for line in logical_lines(file):
            option = PATH_OPTION.fullmatch(line)
            if option and (path := local_path(option[2], base, line)):
                if option[1] in ("-f", "--find-links"):
                    self.find_links.append(path)
                    self.contents[path] = checksum(path)
                else:
                    lines = self.constraints if option[1] in ("-c", "--constraint") else into
                    self.add_file(path, path.parent, lines, depth + 1)
            elif line.startswith("-") and not line.startswith(("-e", "--editable")):
                self.options.append(line)
            else:
                self.add_requirement(line, into)

    def add_requirement(self, line: str, into: list[str]) -> None:
        parts = REQUIREMENT.fullmatch(line)
        assert parts, "every part of the pattern may be empty"
        place, extras, tail = parts["place"], parts["extras"] or parts["named_extras"] or "", parts["tail"] or ""
        is_path = parts["editable"] or place.startswith((".", "file:")) or "/" in place or place.endswith(ARCHIVES)
        # An index would be asked for it, and anyone may publish a package under such a name.
        if not is_path and re.fullmatch(r"[\w.-]+\.(txt|in|toml|ya?ml)", line):
            raise TrainerError(f"`{line}` is the name of a file, not of a package; give its text, or `-r {line}`")
        path = local_path(place, Path.cwd(), line) if is_path else None
        if path is None:
            # A checkout that is editable would lie outside the environment, and uv makes none.
            into.append(line[len(parts["editable"] or "") :])
        elif path.is_file():
            self.contents[path] = checksum(path)
            into.append(f"{path}{extras}{tail}")
        elif tail:
            raise TrainerError(f"`{line}`: a folder is always installed as it is; remove `{tail.strip()}`")
        else:
            self.folders.append((path, extras_in(extras)))


def read(file: Path) -> Requirements:
    requirements = Requirements()
    requirements.add_file(file, Path.cwd(), requirements.packages)
    return requirements


def normalized(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def name_in(requirement: str) -> str:
    return normalized(re.split(r"[^\w.-]", requirement)[0])


def extras_in(requirement: str) -> set[str]:
    listed = re.match(r"[\w.-]*\s*\[(.*?)\]", requirement)
    return {normalized(extra.strip()) for extra in listed[1].split(",")} if listed else set()


def logical_lines(file: Path) -> list[str]:
    content = file.read_bytes()
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    lines = content.decode("utf-16" if is_wide else "utf-8-sig", errors="replace").splitlines()
    text = "\n".join(re.sub(r"(^|\s)#.*", "", line) for line in lines)
    return [line.strip() for line in text.replace("\\\n", "").splitlines() if line.strip()]


def local_path(place: str, base: Path, line: str) -> Path | None:
    """None for a URL."""
    place = os.path.expandvars(place)
    if place.startswith("file:"):
        place = unquote(re.sub(r"^file:(//(localhost)?)?", "", place))
    elif "://" in place or place.startswith("git+"):
        return None
    path = Path(os.path.normpath(base / place))
    if not path.exists():
        advice = "write the package's name and version instead" if place.startswith("/") else "send it with --file"
        raise TrainerError(f"`{line}` names {place}, which is not there where the job runs; {advice}")
    return path


def checksum(path: Path) -> str:
    digest = hashlib.sha256()
    for file in [path] if path.is_file() else sorted(file for file in path.iterdir() if file.name.endswith(ARCHIVES)):
        digest.update(os.fsencode(file.name))
        if Path.cwd() in file.parents:
            with file.open("rb") as content:
                while chunk := content.read(1 << 20):
                    digest.update(chunk)
        else:
            # A site's wheels may be gigabytes, and unlike a job's copies they keep their times.
            digest.update(f"{file.stat().st_size} {file.stat().st_mtime_ns}".encode())
    return digest.hexdigest()
