"""A binary installed outside the checkout serves its dashboard and trains both examples from an empty folder."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import requests

from harness import bare_environment, wait_for


@pytest.mark.parametrize("source", ["from-package", "from-git"])
def test_the_installed_binary_trains_the_example(source, tmp_path_factory):
    taod = Path(os.environ["WORK"]) / source / "bin/taod"
    folder, log = tmp_path_factory.mktemp("empty"), tmp_path_factory.mktemp("log") / "server.log"
    environment = bare_environment(folder)
    with log.open("w") as output:
        command = [taod, "serve", "--listen", "127.0.0.1:0"]
        server = subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output)

    def run(*command):
        return subprocess.run(command, cwd=folder, env=environment, check=True, stdout=subprocess.PIPE).stdout

    try:
        address = wait_for(lambda: re.search(r"listening on (http://\S+)\s", log.read_text()), "the server", 120)
        environment["TAOD_URL"] = address[1]
        try:
            assert requests.get(f"{address[1]}/static/pages/job.js", timeout=60).ok
            trained = json.loads(run(taod, "train", "--example", "--json"))
            predicted = json.loads(run(taod, "predict", "shapes", "shapes/circle/0000.png", "--json"))
            example = Path(os.environ["REPO"]) / "examples/train_digits.py"
            run("env", f"PYTHONPATH={os.environ['PYTHONPATH']}", sys.executable, example)
        finally:
            for job in json.loads(run(taod, "jobs", "--json", "--state", "queued,starting,running"))["jobs"]:
                run(taod, "cancel", job["id"])
                run(taod, "logs", "--follow", job["id"])
    finally:
        server.kill()
        server.wait()
    assert json.loads((folder / "digits-results/results.json").read_text())["val_accuracy"] >= 0.95
    assert trained["metrics"]["accuracy"] >= 0.9
    assert (folder / "taod-results/shapes/model.onnx").is_file()
    assert ",circle" in (folder / predicted["output"] / "result.csv").read_text()
