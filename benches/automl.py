"""Compare taod's searchers with Optuna and scikit-learn, and time parallel trials against serial ones.

    pip install optuna scikit-learn
    python3 benches/automl.py --taod target/release/taod

taod is measured as a user meets it: a server is started, and each trial is a job.
"""

import argparse
import contextlib
import functools
import json
import math
import os
import secrets
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import automl_functions
from automl_functions import FUNCTIONS, Function

TRIALS = 40
PARTS = ["bayesian", "random", "optuna-tpe", "sklearn-gp", "parallel"]


@dataclass
class Server:
    url: str
    key: str

    def call(self, path: str, body: object = None) -> dict[str, Any]:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Authorization": f"Bearer {self.key}"})
        with urllib.request.urlopen(request) as response:
            return dict(json.load(response))

    def run(self, request: dict[str, Any]) -> dict[str, Any]:
        job = self.call("/jobs", request)
        while not job["ended_at"]:
            job = self.call(f"/jobs/{job['id']}?wait=60")
        if job["state"] != "succeeded":
            sys.exit(f"a search failed: {job['failure']}")
        return job


@contextlib.contextmanager
def serve(taod: Path) -> Iterator[Server]:
    """A server whose pool lists four GPUs. No trial here touches one, so they need not exist."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    server = Server(f"http://{address}/taod/v1", secrets.token_hex(16))
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "taod.toml")
        config.write_text('[pools.local]\nexecutor = "local"\nruntime = "process"\ngpus = ["0", "1", "2", "3"]\n')
        command = [str(taod), "serve", "--listen", address, "--data-dir", f"{folder}/data", "--config", str(config)]
        env = {"PATH": os.environ["PATH"], "TAOD_ADMIN_KEY": server.key, "TAOD_LOG": "warn"}
        with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL) as process:
            try:
                while process.poll() is None:
                    with contextlib.suppress(OSError):
                        server.call("/pools")
                        break
                    time.sleep(0.1)
                yield server
            finally:
                process.terminate()


def with_taod(server: Server, algorithm: str, function: Function, seed: int) -> float:
    space = {f"x{axis}": {"min": low, "max": high} for axis, (low, high) in enumerate(function.bounds)}
    search: dict[str, object] = {"algorithm": algorithm, "metric": "value", "goal": "min", "space": space}
    search |= {"max_trials": TRIALS, "parallel": 1, "seed": seed}
    job = server.run({"command": [sys.executable, "-S", automl_functions.__file__, function.name], "search": search})
    return float(job["search"]["best"]["value"])


def with_optuna(function: Function, seed: int) -> float:
    import optuna

    def objective(trial: optuna.Trial) -> float:
        return function.at([trial.suggest_float(f"x{axis}", *ends) for axis, ends in enumerate(function.bounds)])

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    study.optimize(objective, n_trials=TRIALS)
    return float(study.best_value)


def with_sklearn(function: Function, seed: int) -> float:
    """Ten random trials, then a Matérn 5/2 process with expected improvement, polished by L-BFGS-B."""
    import numpy as np
    from scipy.optimize import minimize
    from scipy.special import ndtr
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.gaussian_process.kernels import ConstantKernel, Matern

    rng = np.random.default_rng(seed)
    low, high = np.array(function.bounds).T
    axes = len(low)
    points = list(rng.random((10, axes)))
    values = [function.at(low + point * (high - low)) for point in points]
    kernel = ConstantKernel(1.0, (1e-2, 1e3)) * Matern([0.5] * axes, (1e-2, 1e2), nu=2.5)
    model = GaussianProcessRegressor(kernel, alpha=1e-6, normalize_y=True, random_state=seed)

    def improvement(candidates: np.ndarray) -> np.ndarray:
        mean, deviation = model.predict(candidates, return_std=True)
        z = (min(values) - mean) / np.maximum(deviation, 1e-12)
        return deviation * (z * ndtr(z) + np.exp(-z * z / 2) / math.sqrt(math.tau))

    def descent(point: np.ndarray) -> tuple[float, np.ndarray]:
        heights = -improvement(np.vstack([point, point + 1e-6 * np.eye(axes)]))
        return heights[0], (heights[1:] - heights[0]) / 1e-6

    while len(values) < TRIALS:
        with warnings.catch_warnings(action="ignore"):
            model.fit(points, values)
            candidates = rng.random((2000, axes))
            starts = [*candidates[np.argsort(-improvement(candidates))[:2]], points[np.argmin(values)]]
            peaks = [minimize(descent, start, jac=True, bounds=[(0, 1)] * axes) for start in starts]
        points.append(min(peaks, key=lambda peak: peak.fun).x)
        values.append(function.at(low + points[-1] * (high - low)))
    return min(values)


def report_regret(name: str, method: Callable[[Function, int], float], seeds: Sequence[int]) -> None:
    for function in FUNCTIONS:
        regrets = [method(function, seed) - function.minimum for seed in seeds]
        lower, median, upper = statistics.quantiles(regrets, n=4)
        print(f"{name:11} {function.name:10} median regret {median:.3g} (quartiles {lower:.3g} to {upper:.3g})")


def report_speedup(server: Server) -> None:
    def seconds(limit: dict[str, int]) -> float:
        script = """sleep 2; echo '{"kpi": {"loss": 0.'$RANDOM'}}' >> status.json"""
        search = {"metric": "loss", "max_trials": 20, "space": {"x": {"min": 0, "max": 1}}} | limit
        start = time.monotonic()
        server.run({"command": ["bash", "-c", script], "gpus": 1, "search": search})
        return time.monotonic() - start

    serial, parallel = seconds({"parallel": 1}), seconds({})
    print(f"20 trials of 2 s: {serial:.1f} s one at a time, {parallel:.1f} s on 4 GPUs, ratio {parallel / serial:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--taod", type=Path, default=Path("target/release/taod"))
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()
    peers = {"optuna-tpe": with_optuna, "sklearn-gp": with_sklearn}
    for part in args.only:
        if part in peers:
            report_regret(part, peers[part], range(args.seeds))
            continue
        with serve(args.taod) as server:
            if part == "parallel":
                report_speedup(server)
            else:
                report_regret(part, functools.partial(with_taod, server, part), range(args.seeds))


if __name__ == "__main__":
    main()
