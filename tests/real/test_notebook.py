import json
import os
from pathlib import Path

import nbclient
import nbformat


def test_the_notebook_runs_from_top_to_bottom(start_server, trainer_python, tmp_path, monkeypatch):
    config = '[pools.local]\nruntime = "process"\ngpus = []\n'
    server = start_server(config, env={"TAOD_PYTHON": trainer_python})
    monkeypatch.setenv("TAOD_URL", server.url)
    monkeypatch.setenv("TAOD_KEY", server.key)
    notebook = nbformat.read(Path(os.environ["REPO"]) / "examples/classify_shapes.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, timeout=1800, startup_timeout=600).execute(cwd=str(tmp_path))

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert "epoch 3/3 train_loss" in "".join(output.get("text", "") for output in outputs)
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2
    assert (tmp_path / "shapes.pth").stat().st_size > 40e6
    evaluation = server.api.get("/jobs", action="evaluate")["jobs"][0]
    assert json.loads(server.api.file(evaluation, "evaluate/results.json"))["val_accuracy"] >= 0.9
