"""A project's whole life through the command line, for a pool of plain processes on this machine."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np

from contract import processes_with, unique_seconds


def runs_is_swept_and_goes_on_after_a_kill(server, folder):
    api, project = server.api, shutil.copytree(Path(__file__).with_name("own_project"), folder / "project")
    np.save(project / "start.npy", [0.0, 0.0])
    (project / ".gitignore").write_text("secrets.yaml\n")
    (project / "secrets.yaml").write_text("password")
    (folder / "line").mkdir()
    (folder / "line/points.txt").write_text("1 2\n-1 -2\n")

    def taod(*arguments):
        env = {"PATH": os.environ["PATH"], "TAOD_URL": server.url, "TAOD_KEY": server.key}
        ran = subprocess.run([os.environ["TAOD_BIN"], *arguments], cwd=project, env=env, capture_output=True, text=True)
        assert ran.returncode == 0, ran.stdout + ran.stderr
        return ran.stdout.strip()

    def losses(job):
        points = api.get(f"/jobs/{job}/metrics")["kpi"]["train/loss"]["points"]
        return [[point["x"], point["value"]] for point in points]

    taod("upload", "../line")
    submit = ["submit", "--file", ".", "--requirements", "requirements.txt", "--dataset", "line"]
    command = ["--", "./train.py", "--data", "{{datasets.data}}"]
    job = json.loads(taod(*submit, "-f", "--json", *command))["id"]
    # Each step leaves 0.8 of the error in the slope.
    assert np.allclose(losses(job), [[epoch, 4 * 0.64**epoch] for epoch in range(1, 6)])
    sent = [file["path"] for file in api.get(f"/jobs/{job}/files", project="true")["files"]]
    assert "start.npy" in sent and "secrets.yaml" not in sent

    grid = ["--param", "lr=0.01,0.3,0.1", "--metric", "train/loss"]
    search = api.wait_succeeded(taod(*submit, *grid, *command, "--lr", "{{params.lr}}"))["search"]
    assert search["best"]["params"] == {"lr": 0.3} and len(search["trials"]) == 3
    assert not any("Installing" in api.log(trial["job"]) for trial in search["trials"])

    endless = unique_seconds()
    job = taod(*submit, *command, "--epochs", endless)
    api.wait_log(job, "epoch 3 is saved")
    # By its arguments, since a node may number its processes by itself.
    (program,) = set(processes_with(f"--epochs {endless}")) & set(processes_with("python ./train.py"))
    os.kill(program, signal.SIGKILL)
    assert api.wait_ended(job)["state"] == "failed"
    taod("download", job, "last.npy", "-o", "../killed")
    done = int(np.load(folder / "killed/last.npy")[0])
    (project / "train.py").write_text((project / "train.py").read_text().replace("starts after", "goes on after"))
    taod("resume", job, "--file", ".", *command, "--epochs", str(done + 2))
    assert f"goes on after epoch {done}\n" in api.log(api.wait_succeeded(job))
    assert [step for step, _ in losses(job)][-2:] == [done + 1, done + 2]
