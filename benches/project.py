"""How long an unchanged project takes from `taod submit` to its program's first line, with its environment cached.

python3 benches/project.py target/release/taod
"""

import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RUNS = 7
# A name, and how many files there are of each size.
PROJECTS = {"200 MB in 220 files": {9_900_000: 20, 10_000: 200}, "10 MB in 5,000 files": {2_000: 5_000}}
PROGRAM = "import time, six; print('began', time.time())"


def fill(folder: Path, counts: dict[int, int]) -> None:
    content = random.Random(0)
    for size, count in counts.items():
        for number in range(count):
            file = folder / f"{size}-{number // 100}/{number}"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content.randbytes(size))
    (folder / "train.py").write_text(PROGRAM)
    (folder / "requirements.txt").write_text("six==1.17.0\n")


def submit(taod: Path, folder: Path, env: dict[str, str]) -> tuple[float, bool]:
    """The seconds until the program began, and whether anything was sent or installed."""
    # Earlier runs' copies would otherwise be written out during this one.
    os.sync()
    began = time.time()
    command = [str(taod), "submit", "--file", ".", "--requirements", "requirements.txt", "-f", "--"]
    run = subprocess.run([*command, "python", "train.py"], cwd=folder, env=env, capture_output=True, text=True)
    if run.returncode != 0:
        sys.exit(run.stdout + run.stderr)
    return float(run.stdout.split()[-1]) - began, "taod: sent" in run.stderr or "Installing" in run.stdout


def address(server: subprocess.Popen[bytes], log: Path) -> str:
    while not (found := re.search(r"listening on (http://\S+)\s", log.read_text())):
        if server.poll() is not None:
            sys.exit(log.read_text())
        time.sleep(0.05)
    return found[1]


def main(taod: Path, work: Path) -> None:
    (work / "taod.toml").write_text("[pools.local]\nruntime = 'process'\ngpus = []\n")
    # This Python's own folder, since a version manager's shim takes longer to start than Python does.
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    env["TAOD_ADMIN_KEY"] = env["TAOD_KEY"] = os.urandom(16).hex()
    with (work / "log").open("w") as log:
        serve = [str(taod), "serve", "--listen", "127.0.0.1:0", "--config", "taod.toml", "--data-dir", "data"]
        server = subprocess.Popen(serve, cwd=work, env=env, stdout=log, stderr=log)
    try:
        env["TAOD_URL"] = address(server, work / "log")
        for name, counts in PROJECTS.items():
            fill(work / name, counts)
            (first, _), *again = [submit(taod, work / name, env) for _ in range(RUNS + 1)]
            if any(did_more for _, did_more in again):
                sys.exit(f"{name}: a later submission sent or installed something")
            times = sorted(seconds for seconds, _ in again)
            print(f"{name}: first {first:.2f} s; again, with nothing sent, {statistics.median(times):.2f} s", end=" ")
            print(f"({times[0]:.2f} to {times[-1]:.2f} in {RUNS} runs)")
    finally:
        server.terminate()
        server.wait()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]).resolve(), Path(folder))
