"""How the trainer makes its Python environment, with the real uv and pip. The driver's library is a stand-in."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from package_index import PackageIndex

UV = Path(os.environ["RIG_TOOLS"]) / "uv/bin/uv"
# The newest CUDA that each driver knows.
DRIVERS = {418: 10010, 470: 11040, 535: 12020, 570: 12080, 580: 13000}
P100, V100, A100, RTX_5090 = "60", "70", "80", "120"

assert platform.machine() == "x86_64", "on another processor, other builds come from PyTorch's own index"


class Host:
    def __init__(self, folder, index):
        self.folder, self.index, self.python = folder, index, sys.executable
        shutil.copytree(Path(os.environ["REPO"]) / "python/trainer", folder / "trainer")
        (folder / "trainer/main.py").write_text("import sys, torch; print(sys.argv[1], 'on', torch.__version__)")
        (folder / "bin").mkdir()
        (folder / "bin/uv").symlink_to(UV)
        self.env = {"HOME": str(folder), "PATH": str(folder / "bin"), **index.env}

    def with_gpus(self, driver, gpus):
        self.env |= {"LD_LIBRARY_PATH": os.environ["STAND_IN_DRIVER"], "STAND_IN_GPUS": gpus}
        self.env |= {"STAND_IN_CUDA": str(DRIVERS[driver])}
        return self

    def start(self, **env):
        command = [self.python, self.folder / "trainer/bootstrap.py", "train"]
        return subprocess.Popen(
            command, cwd=self.folder, env=self.env | env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )

    def log(self, **env):
        return self.start(**env).communicate()[0]


@pytest.fixture
def host(tmp_path):
    index = PackageIndex(tmp_path, UV)
    yield Host(tmp_path, index)
    index.close()


def hide_the_driver(host):
    """A machine that runs these tests may have a real one."""
    host.env["CUDA_VISIBLE_DEVICES"] = ""


@pytest.mark.parametrize(
    ("driver", "gpus", "torch"),
    [
        (470, V100, "2.7.1+cu118"),
        (535, A100, "2.10.0"),
        (535, P100, "2.7.1"),
        (570, RTX_5090, "2.10.0"),
        (580, A100, "2.16.0"),
        (580, V100, "2.10.0"),
        (580, f"{A100},{P100}", "2.7.1"),
    ],
)
def test_the_build_fits_the_driver_and_the_gpus(host, driver, gpus, torch):
    log = host.with_gpus(driver, gpus).log()
    assert log.endswith(f"train on {torch}\n"), log


def test_each_job_goes_by_its_own_gpus_and_one_with_none_takes_what_is_there(host):
    host.with_gpus(580, f"{P100},{RTX_5090}")
    assert host.log(CUDA_VISIBLE_DEVICES="0").endswith("train on 2.7.1\n")
    assert host.log(CUDA_VISIBLE_DEVICES="") == "train on 2.7.1\n"
    assert host.log(CUDA_VISIBLE_DEVICES="1").endswith("train on 2.16.0\n")


@pytest.mark.parametrize("has_uv", [True, False])
def test_with_no_gpu_the_small_build_is_taken(host, has_uv):
    hide_the_driver(host)
    log = host.log(**({} if has_uv else {"PATH": "/nonexistent"}))
    assert log.endswith("train on 2.16.0+cpu\n"), log
    assert host.with_gpus(535, A100).log(CUDA_VISIBLE_DEVICES="0").endswith("train on 2.10.0\n")


def test_with_no_gpu_the_usual_index_will_do(host):
    hide_the_driver(host)
    host.index.down.add("whl")
    log = host.log()
    assert "could not be had" in log and log.endswith("train on 2.16.0\n"), log


def test_a_sites_own_index_is_the_only_one_asked(host):
    hide_the_driver(host)
    log = host.log(PIP_INDEX_URL="https://mirror.test/simple")
    assert "`cpu`" not in log and log.endswith("train on 2.16.0\n"), log


@pytest.mark.parametrize(("driver", "gpus", "words"), [(418, V100, "driver 450"), (535, "87", "JetPack")])
def test_a_machine_that_no_build_fits_is_told_so(host, driver, gpus, words):
    log = host.with_gpus(driver, gpus).log()
    assert words in log and "TAOD_PYTHON" in log and "Installing" not in log


def test_a_broken_driver_installs_nothing_for_a_job_that_needs_it(host):
    del host.with_gpus(535, A100).env["STAND_IN_CUDA"]
    log = host.log(TAOD_GPUS="1")
    assert "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH" in log and "Installing" not in log
    assert host.log(TAOD_GPUS="0").endswith("train on 2.16.0+cpu\n")


def test_an_old_python_looks_for_a_newer_one(host):
    host.with_gpus(535, A100).python = os.environ["OLD_PYTHON"]
    assert "is Python 3.6" in (log := host.log()) and "dnf install" in log
    assert "needs 3.10" in host.log(TAOD_PYTHON=host.python)
    (host.folder / f"bin/python3.{sys.version_info.minor}").symlink_to(os.path.realpath(sys.executable))
    (host.folder / "bin/python3.14").symlink_to("/bin/false")
    assert host.log().endswith("train on 2.10.0\n")


@pytest.mark.parametrize(("env", "installer"), [({}, "uv pip install"), ({"PATH": "/nonexistent"}, "-m pip install")])
def test_racing_jobs_make_one_environment(host, env, installer):
    host.with_gpus(535, A100)
    logs = [job.communicate()[0] for job in [host.start(**env) for _ in range(3)]]
    assert all(log.endswith("train on 2.10.0\n") for log in logs), logs
    (maker,) = [log for log in logs if installer in log]
    assert "6 GB" in maker and "CUDA 12.2 and compute capability 8.0" in maker
    assert host.log(**env) == "train on 2.10.0\n"


def test_a_failed_set_up_says_what_to_do_and_is_tried_again(host):
    host.with_gpus(470, A100).index.down.add("whl")
    failed = host.start()
    log = failed.communicate()[0]
    assert failed.returncode == 1 and "PyTorch's own package index" in log and "TAOD_PYTHON" in log
    host.index.down.clear()
    assert host.log().endswith("train on 2.7.1+cu118\n")
