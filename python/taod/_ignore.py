"""Git's ignore rules, and those of `.taodignore`, which outrank them.

A rule is about one file or folder, never about what is inside it. `pathspec` matches what is inside as well, so that a
`!data/` in `.taodignore` would bring back a `data/secrets.yaml` that another rule names.
"""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple


def git(folder: Path, *words: str) -> str | None:
    """Its output; None if it fails, or is not installed."""
    command = ["git", "--no-optional-locks", "--literal-pathspecs", *words]
    try:
        output = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return None
    return os.fsdecode(output).rstrip("\r\n")


class Rule(NamedTuple):
    # How many parts the path of its folder has.
    depth: int
    globs: list[str]
    is_anchored: bool
    only_folders: bool
    brings_back: bool


class Ignored(NamedTuple):
    """The rules that hold in one folder, the weakest first."""

    gits: tuple[Rule, ...] = ()
    own: tuple[Rule, ...] = ()

    @classmethod
    def at(cls, folder: Path) -> Ignored:
        rules = cls(_global_rules(folder))
        for above in [*reversed(folder.parents), folder]:
            rules = rules.inside(above)
        return rules

    def inside(self, folder: Path) -> Ignored:
        gits = self.gits
        # Git's rules count only up to the root of a repository.
        if os.path.exists(folder / ".git"):
            exclude = git(folder, "rev-parse", "--git-path", "info/exclude") or ".git/info/exclude"
            gits = _global_rules(folder) + _rules(folder / exclude, folder)
        return Ignored(gits + _rules(folder / ".gitignore", folder), self.own + _rules(folder / ".taodignore", folder))

    def names(self, path: Path, is_folder: bool) -> bool:
        parts = path.parts
        for rule in reversed(self.gits + self.own):
            names = parts[rule.depth :] if rule.is_anchored else parts[-1:]
            if (is_folder or not rule.only_folders) and _matches(rule.globs, names):
                return not rule.brings_back
        return False


def _global_rules(folder: Path) -> tuple[Rule, ...]:
    usual = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "git", "ignore")
    return _rules(folder / (git(folder, "config", "--path", "core.excludesFile") or usual), folder)


def _rules(file: Path, folder: Path) -> tuple[Rule, ...]:
    if not os.path.isfile(file):
        return ()
    rules = []
    for line in file.read_text("utf-8-sig", "surrogateescape").split("\n"):
        line = re.sub(r"(?<!\\) +$", "", line)
        pattern = line.removeprefix("!").removesuffix("/")
        if pattern and not line.startswith("#"):
            globs = [_for_fnmatch(glob) for glob in pattern.removeprefix("/").split("/")]
            rules.append(Rule(len(folder.parts), globs, "/" in pattern, line.endswith("/"), line.startswith("!")))
    return tuple(rules)


def _for_fnmatch(glob: str) -> str:
    """`fnmatch` has no backslash, and negates a set only with `!`."""

    def replacement(found: re.Match[str]) -> str:
        return "[!" if found[1] is None else f"[{found[1]}]" if found[1] in "*?[" else found[1]

    return re.sub(r"\\(.)|\[\^", replacement, glob)


def _matches(globs: Sequence[str], names: Sequence[str]) -> bool:
    if not globs or not names:
        return not globs and not names
    if globs[0] == "**":
        return len(globs) == 1 or _matches(globs[1:], names) or _matches(globs, names[1:])
    return fnmatchcase(names[0], globs[0]) and _matches(globs[1:], names[1:])
