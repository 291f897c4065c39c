"""Requests and jobs a second, and how they hold up in a large installation."""

import asyncio
import io
import json
import statistics
import tarfile
import time
from collections.abc import Iterator

import peers
from figures import Figure
from taod import Taod
from tools import Request, rate, timed, wait_for

TRAIN = {"action": "train", "specs": {"train": {"train_config": {"runner": {"max_epochs": 1}}}}}
ENDED_JOBS, QUEUED_JOBS = 100_000, 10_000


def post_many(server: Taod, request: Request, count: int) -> None:
    """Over 16 connections, with less overhead than a client library has."""
    body = json.dumps(request.body)
    head = f"Host: taod\r\nAuthorization: Bearer {server.key}\r\nContent-Length: {len(body)}"
    message = f"POST {request.url.removeprefix(server.url)} HTTP/1.1\r\n{head}\r\n\r\n{body}".encode()
    turns = iter(range(count))

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
        for _ in turns:
            writer.write(message)
            head = await reader.readuntil(b"\r\n\r\n")
            reply = await reader.readexactly(int(head.split(b"content-length: ")[1].split(b"\r")[0]))
            if not head.startswith(b"HTTP/1.1 201"):
                raise RuntimeError(reply.decode())
        writer.close()

    async def clients() -> None:
        await asyncio.gather(*(client() for _ in range(16)))

    asyncio.run(clients())


def pending_model(server: Taod) -> str:
    """The TAO path of a model's jobs. The GPU is taken, so that they stay pending as NVIDIA's do."""
    server.hold(gpus=1)
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for name in ["classes.txt", "images_train/a/1.png", "images_val/a/1.png"]:
            entry = tarfile.TarInfo(name)
            entry.size = 2
            archive.addfile(entry, io.BytesIO(b"a\n"))
    dataset = server.call("POST", "datasets", {"type": "image_classification", "format": "classification_pyt"})["id"]
    server.call("PUT", f"datasets/{dataset}/archive", data=data.getvalue())
    fields = {"network": "classification_pyt", "release": "5.2", "train_datasets": [dataset], "eval_dataset": dataset}
    model = server.call("POST", "models", fields)
    return f"/api/v1/orgs/bench/experiments/{model['id']}/jobs"


def api(database: str) -> Iterator[Figure]:
    nvidia, nginx = peers.nvidia(), peers.nginx_small_file()
    with Taod(database).running() as server:
        jobs = pending_model(server)
        get = rate(server.request(f"{jobs}/{server.call('POST', jobs, TRAIN)}"))
        yield Figure("Get one job", get, "/s", "NVIDIA", nvidia["get"], at_least=50)
        yield Figure("Get one job", get, "/s", "nginx", nginx, at_least=0.25)
        count = peers.LISTED_JOBS - 1
        submit = count / timed(lambda: post_many(server, server.request(jobs, TRAIN), count))
        yield Figure("Submit", submit, "/s", "NVIDIA", nvidia["submit"], at_least=50)
        peers.require_full_list(server.call("GET", jobs))
        listed = rate(server.request(jobs), connections=2)
        yield Figure("List 1,000 jobs", listed, "/s", "NVIDIA", nvidia["list"], at_least=20)


def start_ms(server: Taod) -> float:
    def sample() -> float:
        submitted = time.time_ns()
        job = server.submit(*peers.CLOCK)
        time.sleep(0.05)
        server.wait(job)
        return (int(server.log_file(job).read_text()) - submitted) / 1e6

    return statistics.median(sample() for _ in range(peers.START_SAMPLES))


def dispatch(database: str) -> Iterator[Figure]:
    hyperqueue = peers.hyperqueue()
    with Taod(database).running() as server:
        yield Figure(
            "Submit to first instruction", start_ms(server), "ms", "HyperQueue", hyperqueue["start"], at_most=2
        )

        def run_all() -> None:
            post_many(server, server.request("jobs", {"command": ["true"]}), peers.NO_OP_JOBS)
            wait_for(
                lambda: not server.call("GET", "jobs?state=queued,starting,running&limit=1")["jobs"], "no-ops", 0.1
            )

        per_second = peers.NO_OP_JOBS / timed(run_all)
        if server.call("GET", "jobs?state=failed")["jobs"]:
            raise RuntimeError("a no-op job failed")
        yield Figure("No-op jobs", per_second, "/s", "HyperQueue", hyperqueue["no-op"], at_least=0.5)


def repeat_ended_job(server: Taod, job: str) -> None:
    """Copies a real job's rows, which is much quicker than running as many."""
    numbers = f"WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {ENDED_JOBS})"
    new_id = "'00000000-0000-4000-8000-' || (100000000000 + i)"
    kept = "owner_id, name, description, pool, priority, resources, retries, status_files, status, state, revision"
    kept += ", updated_at"
    attempt = "number, owner_id, pool, nodes, total_gpus, devices, log_offset, status_offset, outcome, cleaned"
    for table, columns, values, match in [
        ("jobs", f"id, created_at, {kept}", f"created_at - i, {kept}", "id"),
        ("job_work", "job_id, work", "work", "job_id"),
        ("events", "job_id, revision, at, state, message", "revision, at, state, message", "job_id"),
        (
            "attempts",
            f"id, job_id, started_at, ended_at, {attempt}",
            f"{new_id}, started_at, ended_at, {attempt}",
            "job_id",
        ),
    ]:
        copies = f"SELECT {new_id}, {values} FROM {table}, n WHERE {match} = '{job}'"
        server.sql(f"{numbers} INSERT INTO {table} ({columns}) {copies}")
    if server.postgres:
        server.sql("ANALYZE")


def scale(database: str) -> Iterator[Figure]:
    def measure(server: Taod, queued: int) -> list[float]:
        jobs = pending_model(server)
        job = server.call("POST", jobs, TRAIN)
        post_many(server, server.request(jobs, TRAIN), queued - 1)
        page = 1000 / rate(server.request("jobs?limit=100"), connections=1)
        return [1000 / rate(server.request(f"{jobs}/{job}"), connections=1), page, start_ms(server)]

    with Taod(database).running() as server:
        # Just enough to fill the page.
        small = measure(server, 100)
    server = Taod(database)
    with server.running():
        server.wait(job := server.submit("true", gpus=1))
    # The server may have stopped before its clean-up, which every copy would then be owed.
    server.sql("UPDATE attempts SET cleaned = 1")
    repeat_ended_job(server, job)
    with server.running():
        server.call("POST", "pools/local/undrain")
        large = measure(server, QUEUED_JOBS)
    for work, ours, before in zip(["get", "first page", "dispatch"], large, small, strict=True):
        yield Figure(f"100,000 ended and 10,000 queued: {work}", ours, "ms", "100 jobs", before, at_most=1.5)
