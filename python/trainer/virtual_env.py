"""One virtual environment for a user's requirements, and uv or pip at work on it."""

from __future__ import annotations

import importlib.metadata
import re
import shlex
import shutil
import subprocess
import sys
from collections import deque
from pathlib import Path

from environment import installer_env, pip_has_own_source, say
from errors import TrainerError
from requirement_lines import Requirements

LAUNCHER = """#!/usr/bin/env python
import sys
from importlib.metadata import EntryPoint
if __name__ == "__main__":
    sys.exit(EntryPoint({name!r}, {value!r}, "console_scripts").load()())
"""


class Conflict(TrainerError):
    """No versions satisfy all that was asked. Asking again would change nothing."""


def packages_of(folder: Path) -> Path:
    return folder / f"lib/python3.{sys.version_info.minor}/site-packages"


def own_pip() -> tuple[int, ...]:
    """The version of the pip that this Python has, or () for none."""
    try:
        return tuple(map(int, re.findall(r"\d+", importlib.metadata.version("pip"))))
    except importlib.metadata.PackageNotFoundError:
        return ()


class VirtualEnv:
    def __init__(self, folder: Path, inherited: list[Path], lock: int):
        """`inherited` are the image's folders of packages. The installer holds `lock` too, should it outlive us."""
        self.folder, self.inherited, self.lock = folder, inherited, lock
        self.python = str(folder / "bin/python")
        # Another way will be tried if this fails, so its errors must not pass for the job's.
        self.is_tentative = False
        # Only pip counts an inherited package as installed.
        self.uv = None if inherited or pip_has_own_source() else shutil.which("uv")
        # Giving each environment a pip of its own takes seconds, and on Debian a package that is often missing.
        self.borrows_pip = not self.uv and own_pip() >= ((0,) if inherited else (22, 3))
        self.pip = [self.python, "-m", "pip"]
        if self.borrows_pip and not inherited:
            self.pip = [sys.executable, "-m", "pip", "--python", self.python]

    def create(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        if self.uv:
            self.run([self.uv, "venv", "--quiet", "--python", sys.executable, str(self.folder)])
        else:
            self.run([sys.executable, "-m", "venv", *(["--without-pip"] if self.borrows_pip else []), str(self.folder)])
        self.see(self.inherited)

    def see(self, folders: list[Path]) -> None:
        """Puts their packages behind its own. `--system-site-packages` would miss an image's own venv."""
        lines = (f"import site; site.addsitedir({ascii(str(folder))})\n" for folder in folders)
        (packages_of(self.folder) / "zz-taod.pth").write_text("".join(lines))

    def adopt_programs(self, folders: list[Path]) -> None:
        """A program such as torchrun starts the Python that it was installed for, which lacks these packages."""
        for package in importlib.metadata.distributions(path=list(map(str, folders))):
            for entry in package.entry_points:
                program = self.folder / "bin" / Path(entry.name).name
                if entry.group == "console_scripts" and not program.exists():
                    program.write_text(LAUNCHER.format(name=entry.name, value=entry.value))
                    program.chmod(0o755)

    def install(self, requirements: Requirements, limits: tuple[str, ...] = (), backend: str | None = None) -> None:
        """`backend` names one of PyTorch's own indexes, which only uv can use beside the usual one."""
        if backend and not self.uv:
            self.run([*self.pip, "install", "--quiet", "--disable-pip-version-check", "uv"])
        uv = self.uv or (backend and (shutil.which("uv", path=self.folder / "bin") or shutil.which("uv")))
        constraints = self.write("constraints.txt", [*requirements.constraints, *limits])
        arguments = ["-c", constraints] if requirements.constraints or limits else []
        arguments += ["--torch-backend", backend] if backend else []
        self.run_installer(uv, requirements, requirements.packages, arguments)

    def install_folder(self, requirements: Requirements, folder: Path) -> None:
        """As editable, whatever was asked: a build would trust the `build/` that an earlier attempt left."""
        options = [line for line in requirements.options if line != "--require-hashes"]
        only_sources = Requirements(options=options, find_links=requirements.find_links)
        arguments = ["--no-deps", "-e", str(folder), *([] if self.uv else ["--use-pep517"])]
        self.run_installer(self.uv, only_sources, [], arguments)

    def run_installer(self, uv: str | None, sources: Requirements, packages: list[str], arguments: list[str]) -> None:
        if uv:
            command = [uv, "pip", "install", "--python", self.python]
            # The file was written for pip, which takes the best version from any of its indexes.
            if any(line.startswith("--extra-index-url") for line in sources.options):
                command += ["--index-strategy", "unsafe-best-match"]
        else:
            command = [*self.pip, "install", "--no-compile", "--disable-pip-version-check"]
        for folder in sources.find_links:
            command += ["--find-links", str(folder)]
        if lines := [*sources.options, *packages]:
            command += ["-r", self.write("requirements.txt", lines)]
        self.run([*command, *arguments])

    def write(self, name: str, lines: list[str]) -> str:
        (self.folder / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        return str(self.folder / name)

    def run(self, command: list[str]) -> None:
        """Away from the job's folder, whose files must not steer an installer whose result other jobs get."""
        say(f"+ {shlex.join(command)}")
        env = {name: value for name, value in installer_env().items() if name not in ("PYTHONPATH", "PIP_USER")}
        # A container's home folder does not last. On the environments' disk, uv links files and does not copy them.
        env.setdefault("UV_CACHE_DIR", str(self.folder.with_name("downloads") / "uv"))
        env.setdefault("PIP_CACHE_DIR", str(self.folder.with_name("downloads") / "pip"))
        with subprocess.Popen(
            command,
            cwd=self.folder.parent,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[self.lock],
            errors="replace",
        ) as installer:
            last: deque[str] = deque(maxlen=200)
            for line in installer.stdout or ():
                say(re.sub("^(ERROR|error):", "warning:", line.rstrip()) if self.is_tentative else line.rstrip())
                last.append(line.rstrip())
        if installer.returncode != 0:
            is_conflict = re.search("No solution found|ResolutionImpossible", "\n".join(last))
            reason = reason_in(list(last)) or f"the installer exited with code {installer.returncode}"
            raise Conflict(reason) if is_conflict else TrainerError(reason)


def reason_in(output: list[str]) -> str:
    """From the first complaint on, as one line. Of a failed build, the exception that ended it comes first."""
    start = next((at for at, line in enumerate(output) if re.match(r"\s*(ERROR:|error:|×)", line)), 0)
    exceptions = [line for line in output[start:] if re.match(r"\s*\w+(Error|Exception): ", line)]
    # pip lists every version that it has seen.
    text = re.sub(r" \(from versions: [^)]{80,}\)", "", " ".join([*exceptions[-1:], *output[start:]]))
    return " ".join(re.sub(r"[×│├╰─▶]|\b(ERROR|error):", " ", text).split())[:400]
