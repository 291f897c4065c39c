"""Entry point of classification_timm: makes its Python environment once, then becomes the trainer.

    bootstrap.py ACTION -e SPEC     train, evaluate, export or inference
    bootstrap.py setup              only make the environment, and print its interpreter

This file runs on whatever `python3` the host has, so it uses the standard library alone.
"""

from __future__ import annotations

import fcntl
import hashlib
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from typing import TextIO

HERE = Path(__file__).resolve().parent
REQUIREMENTS = HERE / "requirements.txt"
OLDEST_PYTHON = (3, 10)
ALTERNATIVE = "or name an interpreter that has PyTorch and timm in the `python` setting (TAOD_PYTHON)"


class SetupError(Exception):
    pass


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def environment_dir() -> Path:
    """One folder per set of requirements and interpreter, since hosts may share a home folder."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    digest = hashlib.sha256(REQUIREMENTS.read_bytes()).hexdigest()[:12]
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    return cache / "taod" / f"trainer-py{version}-{platform.machine()}-{digest}"


def installer_env() -> dict[str, str]:
    """The host's settings, with pip's spellings passed on to uv, which reads none of them."""
    env = dict(os.environ)
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    for uv_name, pip_names in {
        "UV_INDEX_URL": ["PIP_INDEX_URL"],
        "UV_EXTRA_INDEX_URL": ["PIP_EXTRA_INDEX_URL"],
        "UV_INSECURE_HOST": ["PIP_TRUSTED_HOST"],
        "SSL_CERT_FILE": ["PIP_CERT", "REQUESTS_CA_BUNDLE"],
    }.items():
        for pip_name in pip_names:
            if env.get(pip_name):
                env.setdefault(uv_name, env[pip_name])
    return env


def pip_has_own_source() -> bool:
    """Whether pip is told where packages are in a way that uv would miss."""
    if os.environ.get("PIP_NO_INDEX"):
        return True
    config_home = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    files = [Path("/etc/pip.conf"), Path.home() / ".pip/pip.conf", config_home / "pip/pip.conf"]
    if os.environ.get("PIP_CONFIG_FILE"):
        files.append(Path(os.environ["PIP_CONFIG_FILE"]))
    settings = "".join(file.read_text(errors="replace") for file in files if os.access(file, os.R_OK))
    return any(key in settings.replace("_", "-") for key in ("index-url", "no-index", "proxy"))


def install(environment: Path, lock: TextIO) -> None:
    python = str(environment / "bin/python")
    uv = shutil.which("uv")
    if uv and not pip_has_own_source():
        steps = [
            [uv, "venv", "--quiet", "--python", sys.executable, str(environment)],
            [uv, "pip", "install", "--python", python, "-r", str(REQUIREMENTS)],
        ]
    else:
        steps = [
            [sys.executable, "-m", "venv", str(environment)],
            [python, "-m", "pip", "install", "--no-compile", "--disable-pip-version-check", "-r", str(REQUIREMENTS)],
        ]
    # Proves the result, and writes the bytecode that every later start would otherwise compile.
    steps.append([python, "-I", "-c", "import timm, torch._dynamo, torch.onnx, onnxscript"])
    for step in steps:
        say("+ " + " ".join(step))
        # The installer holds the lock too, so that one which outlives this process is never raced.
        code = subprocess.call(step, env=installer_env(), stdout=sys.stderr, pass_fds=[lock.fileno()])
        if code != 0:
            raise SetupError(
                f"the command above exited with code {code}. Mend what it reports (it needs a package index, "
                f"6 GB of disk and Python's venv module), {ALTERNATIVE}"
            )


def ensure_environment() -> Path:
    if sys.version_info < OLDEST_PYTHON:
        raise SetupError(
            f"{sys.executable} is Python {platform.python_version()}. Install 3.10 or later, {ALTERNATIVE}"
        )
    environment = environment_dir()
    python = environment / "bin/python"
    ready = environment / "ready"
    if ready.exists() and python.exists():
        return python

    environment.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{environment}.lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"Another job is making the trainer's Python environment in {environment}; waiting for it.")
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not (ready.exists() and python.exists()):
            say(
                f"Making the trainer's Python environment in {environment}. This happens once, downloads about "
                "3 GB (PyTorch with CUDA) and takes about 6 GB of disk."
            )
            shutil.rmtree(environment, ignore_errors=True)
            install(environment, lock)
            ready.touch()
            say("The trainer's Python environment is ready.")
    return python


def main(arguments: list[str]) -> None:
    try:
        python = sys.executable if os.environ.get("TAOD_PYTHON") else str(ensure_environment())
    except (SetupError, OSError) as error:
        sys.exit(f"error: could not make the trainer's Python environment: {error}")
    if arguments == ["setup"]:
        print(python)
        return
    # By path and not with -m, which would let files in the job's working folder stand in for packages.
    os.execv(python, [python, "-u", str(HERE / "main.py"), *arguments])


if __name__ == "__main__":
    main(sys.argv[1:])
