import csv
import json
import os
from pathlib import Path

import nbclient
import nbformat


def execute(notebook, folder):
    nbclient.NotebookClient(notebook, timeout=1800, startup_timeout=600).execute(cwd=str(folder))
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def connect(start_server, monkeypatch, **options):
    server = start_server('[pools.local]\nruntime = "process"\ngpus = []\n', **options)
    monkeypatch.setenv("TAOD_URL", server.url)
    monkeypatch.setenv("TAOD_KEY", server.key)
    return server


def test_the_notebook_runs_from_top_to_bottom(start_server, trainer_python, tmp_path, monkeypatch):
    server = connect(start_server, monkeypatch, env={"TAOD_PYTHON": trainer_python})
    # The second run picks up the training of the first.
    for source in "wheel", "git":
        monkeypatch.setenv("PYTHONPATH", f"{os.environ['WORK']}/client-from-{source}")
        notebook = nbformat.read(Path(os.environ["REPO"]) / "examples/classify_shapes.ipynb", as_version=4)
        outputs = execute(notebook, tmp_path)
        pages = [output["data"]["text/html"] for output in outputs if "text/html" in output.get("data", {})]
        assert all("succeeded" in page for page in pages) and len(pages) == 4
        assert 'aria-label="val_loss"' in pages[0] and "images 450" in pages[-1]
        assert sum("image/png" in output.get("data", {}) for output in outputs) == 1
    assert len(server.api.get("/jobs", action="train")["jobs"]) == 1

    results = tmp_path / "taod-results/drawn-shapes"
    assert (results / "model.onnx").stat().st_size > 1e6
    assert (results / "labels.txt").read_text().split() == ["circle", "square", "triangle"]
    assert json.loads((results / "results.json").read_text())["accuracy"] >= 0.9
    rows = csv.DictReader((results / "predictions/new-shapes/result.csv").open())
    assert sum(row["class"] == ["circle", "square", "triangle"][int(row["image"][0]) % 3] for row in rows) >= 8


def test_watch_redraws_one_output_while_the_job_runs(start_server, tmp_path, monkeypatch):
    connect(start_server, monkeypatch)
    gate, shown = tmp_path / "gate", []
    report = """echo '{"step": %d, "<b>": %d}' >>status.json"""
    script = f"{report % (1, 5)}; until [ -e {gate} ]; do sleep 0.1; done; {report % (2, 7)}"
    cell = f"import taod\ntaod.Client().submit(['sh', '-c', {script!r}], name='<script>').watch(0.2)"

    class Watching(nbclient.NotebookClient):
        def process_message(self, message, *others):
            shown.append(message["content"].get("data", {}).get("text/html", ""))
            if "<polyline" in shown[-1]:
                gate.touch()
            return super().process_message(message, *others)

    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell)])
    Watching(notebook, timeout=600, startup_timeout=600).execute(cwd=str(tmp_path))
    assert any("&lt;b&gt; 5" in page and "succeeded" not in page for page in shown)
    (output,) = notebook.cells[0].outputs
    page = output["data"]["text/html"]
    assert "&lt;b&gt; 7" in page and "succeeded" in page and "<b>" not in page and "<script>" not in page
