#!/usr/bin/env python3
"""Trains on each folder with `taod train` and its defaults, and prints the scores and the time.

    benches/accuracy.py [--taod BINARY] FOLDER...

It starts a server of its own, which runs jobs as processes. docs/trainer.md has the figures and names the data.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CONFIG = '[pools.local]\nexecutor = "local"\nruntime = "process"\n'


def measure(taod: Path, folder: Path, env: dict[str, str], work: Path) -> str:
    def output(*arguments: str | Path) -> str:
        return subprocess.check_output([taod, *arguments], env=env, cwd=work, text=True)

    began = time.monotonic()
    run = json.loads(output("train", folder, "--json"))
    minutes = (time.monotonic() - began) / 60
    results = json.loads((work / run["output"] / "results.json").read_text())
    log = output("logs", run["jobs"]["train"])
    epochs = re.findall(r"^epoch (\d+/\d+) train_loss", log, re.MULTILINE)[-1]
    scores = ", ".join(f"{name} {value:.3f}" for name, value in run["metrics"].items())
    print(log, file=sys.stderr)
    return (
        f"{folder.name}: {scores} on {results['images']} {results['split']} images; {epochs} epochs, {minutes:.1f} min"
    )


def address(log: Path, server: "subprocess.Popen[bytes]") -> str:
    while server.poll() is None:
        if found := re.search(r"http://127\.0\.0\.1:\d+", log.read_text()):
            return found[0]
        time.sleep(0.1)
    sys.exit(log.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--taod", type=Path, default=Path(__file__).parents[1] / "target/release/taod")
    parser.add_argument("folders", type=Path, nargs="+", metavar="FOLDER")
    arguments = parser.parse_args()
    taod = arguments.taod.resolve()
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        (work / "taod.toml").write_text(CONFIG)
        with (work / "log").open("w") as log:
            server = subprocess.Popen(
                [taod, "serve", "--listen", "127.0.0.1:0", "--config", "taod.toml"], cwd=work, stdout=log, stderr=log
            )
        try:
            env = os.environ | {"TAOD_URL": address(work / "log", server)}
            env["TAOD_KEY"] = (work / "taod-data/admin.key").read_text().strip()
            for folder in arguments.folders:
                print(measure(taod, folder.resolve(), env, work), flush=True)
        finally:
            server.terminate()
            server.wait()


if __name__ == "__main__":
    main()
