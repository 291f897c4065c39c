"""The server under test, with authentication on and its ordinary durability."""

import os
import secrets
import sqlite3
import subprocess
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import requests
from tools import Request, free_port, scratch, serving, wait_for

CONFIG = "[pools.local]\nruntime = 'process'\ngpus = ['0']\n"


class Taod:
    """An installation with one declared GPU. `database` is `sqlite` or `postgres`."""

    def __init__(self, database: str, pool_settings: str = "") -> None:
        self.folder, self.port, self.key = scratch(), free_port(), secrets.token_hex(16)
        self.url = f"http://127.0.0.1:{self.port}"
        self.headers = {"Authorization": f"Bearer {self.key}"}
        self.http = requests.Session()
        self.http.headers.update(self.headers)
        self.pid = 0
        self.postgres = ""
        (self.folder / "taod.toml").write_text(CONFIG + pool_settings)
        if database == "postgres":
            self.postgres, name = os.environ["TAOD_TEST_POSTGRES"], f"bench_{secrets.token_hex(4)}"
            self.sql(f"CREATE DATABASE {name}")
            self.postgres = f"{self.postgres.rpartition('/')[0]}/{name}"

    @contextmanager
    def running(self) -> Iterator["Taod"]:
        command = [os.environ["TAOD_BIN"], "serve", "--listen", f"127.0.0.1:{self.port}", "--config", "taod.toml"]
        command += ["--database", self.postgres] if self.postgres else []
        with serving(command, self.port, self.folder, {"PATH": os.environ["PATH"], "TAOD_ADMIN_KEY": self.key}) as pid:
            self.pid = pid
            try:
                yield self
            finally:
                self.end_jobs()

    def end_jobs(self) -> None:
        """Jobs outlive their server. The drain keeps queued ones from taking their place."""
        self.call("POST", "pools/local/drain")
        for job in self.call("GET", "jobs?state=starting,running")["jobs"]:
            self.http.post(f"{self.url}/taod/v1/jobs/{job['id']}/cancel")
        wait_for(lambda: self.call("GET", "pools/local")["running"] == 0, "the jobs to end")

    def address(self, path: str) -> str:
        return f"{self.url}{path}" if path.startswith("/") else f"{self.url}/taod/v1/{path}"

    def request(self, path: str, body: object = None) -> Request:
        return Request(self.address(path), self.headers, body)

    def call(self, method: str, path: str, body: Any = None, data: Any = None) -> Any:
        reply = self.http.request(method, self.address(path), json=body, data=data)
        if not reply.ok:
            raise RuntimeError(f"{method} {path}: {reply.status_code} {reply.text}")
        return reply.json()

    def submit(self, *command: str, gpus: int = 0) -> str:
        return str(self.call("POST", "jobs", {"command": command, "gpus": gpus})["id"])

    def wait(self, job: str) -> None:
        ended = self.call("GET", f"jobs/{job}?wait=600")
        if ended["state"] != "succeeded":
            raise RuntimeError(f"a job did not succeed: {ended}")

    def hold(self, gpus: int = 0) -> str:
        """A job that is running, and stays so."""
        job = self.submit("sleep", "3600", gpus=gpus)
        wait_for(lambda: self.call("GET", f"jobs/{job}")["state"] == "running", "a job to run")
        return job

    def log_file(self, job: str) -> Path:
        return self.folder / "taod-data" / "jobs" / job / "log"

    def sql(self, statement: str) -> None:
        """Only while the server is stopped."""
        if self.postgres:
            subprocess.run([f"{os.environ['POSTGRES_BIN']}/psql", "-qX", self.postgres, "-c", statement], check=True)
            return
        with closing(sqlite3.connect(self.folder / "taod-data" / "taod.db")) as database:
            database.executescript(statement)
