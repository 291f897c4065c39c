"""How the trainer makes its Python environment. Empty modules take the place of its 6 GB of packages."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

BOOTSTRAP = Path(os.environ["REPO"]) / "python/trainer/bootstrap.py"
UV_FOLDER = Path(os.environ["RIG_TOOLS"]) / "uv/bin"


@pytest.fixture
def trainer(tmp_path):
    """A trainer folder that requires `packages-1-py3-none-any.whl`, which is not there yet."""
    shutil.copy(BOOTSTRAP, tmp_path)
    (tmp_path / "requirements.txt").write_text(f"{tmp_path}/packages-1-py3-none-any.whl\n")
    (tmp_path / "main.py").write_text("import sys, timm; print('ran', *sys.argv[1:])")
    return tmp_path


def write_wheel(trainer):
    with zipfile.ZipFile(trainer / "packages-1-py3-none-any.whl", "w") as wheel:
        for module in ("timm", "onnxscript", "torch/__init__", "torch/_dynamo", "torch/onnx"):
            wheel.writestr(f"{module}.py", "")
        wheel.writestr("packages-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: packages\nVersion: 1\n")
        wheel.writestr("packages-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("packages-1.dist-info/RECORD", "")


def start(trainer, path):
    environment = {"HOME": str(trainer), "PATH": str(path)}
    command = [sys.executable, trainer / "bootstrap.py", "train"]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@pytest.mark.parametrize(("path", "installer"), [(UV_FOLDER, "uv pip install"), ("/nonexistent", "-m pip install")])
def test_racing_jobs_make_one_environment(trainer, path, installer):
    write_wheel(trainer)
    logs = [job.communicate()[0] for job in [start(trainer, path) for _ in range(3)]]
    assert all(log.endswith("ran train\n") for log in logs), logs
    (maker,) = [log for log in logs if installer in log]
    assert "6 GB" in maker
    assert start(trainer, path).communicate()[0] == "ran train\n"


def test_a_failed_set_up_says_what_to_do_and_is_tried_again(trainer):
    failed = start(trainer, UV_FOLDER)
    assert "TAOD_PYTHON" in failed.communicate()[0]
    assert failed.returncode == 1
    write_wheel(trainer)
    assert start(trainer, UV_FOLDER).communicate()[0].endswith("ran train\n")
