"""Moving bytes: uploads, downloads and logs, and the memory that they take."""

import os
import random
import selectors
import shutil
import socket
import statistics
import subprocess
import tarfile
import time
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import peers
from figures import Figure
from taod import Taod
from tools import cpu_seconds, memory_mb, scratch, timed, wait_for

FOLLOWERS = 1000
MEBIBYTE = 1 << 20


def curl(server: Taod, url: str, *options: str) -> None:
    key = f"Authorization: Bearer {server.key}"
    subprocess.run(["curl", "-sSf", "-o", os.devnull, "-H", key, *options, url], check=True)


def upload(database: str) -> Iterator[Figure]:
    source, noise = scratch(), random.Random(0)
    for index in range(10_000):
        image = source / "images" / str(index % 100) / f"{index}.jpg"
        image.parent.mkdir(parents=True, exist_ok=True)
        image.write_bytes(noise.randbytes(20_000))
    archive = str(source / "data.tar.gz")
    subprocess.run(["tar", "czf", archive, "-C", source, "images"], check=True)
    ours, theirs = [], []
    with Taod(database).running() as server:
        for _ in range(3):
            url = server.address(f"datasets/{server.call('POST', 'datasets', {})['id']}/archive")
            os.sync()
            ours.append(timed(partial(curl, server, url, "-T", archive)))
            os.sync()
            theirs.append(
                timed(lambda: subprocess.run(["sh", "-c", 'tar xzf "$0" && sync', archive], cwd=scratch(), check=True))
            )
    yield Figure(
        "Upload and unpack 200 MB", statistics.median(ours), "s", "tar, sync", statistics.median(theirs), at_most=1.5
    )


def download(database: str) -> Iterator[Figure]:
    def speed(url: str) -> float:
        return statistics.median(1024 / timed(lambda: curl(server, url)) for _ in range(3))

    with Taod(database).running() as server:
        server.wait(job := server.submit("sh", "-c", "yes | head -c 1073741824 | tee result"))
        os.sync()
        with peers.nginx(server.log_file(job).parent) as url:
            nginx = speed(f"{url}/log")
        for what, path in [("log", "logs"), ("result", "files/result")]:
            ours = speed(server.address(f"jobs/{job}/{path}"))
            yield Figure(f"Download a 1 GB {what}", ours, "MB/s", "nginx", nginx, at_least=0.5)
        server.call("DELETE", f"jobs/{job}")


def follow(server: Taod, job: str, receive_buffer: int | None = None) -> socket.socket:
    """A connection whose headers have been read. HTTP/1.0 gives the log's bytes with no framing."""
    connection = socket.socket()
    if receive_buffer:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    connection.connect(("127.0.0.1", server.port))
    request = f"GET /taod/v1/jobs/{job}/logs?follow=true HTTP/1.0\r\nAuthorization: Bearer {server.key}\r\n\r\n"
    connection.sendall(request.encode())
    head = b""
    while not head.endswith(b"\r\n\r\n"):
        head += connection.recv(1)
    return connection


def gated(server: Taod, script: str) -> tuple[str, Path]:
    """A running job that goes on to `script` once the returned file exists."""
    gate = scratch() / "go"
    job = server.submit("sh", "-c", f'until [ -e "$0" ]; do sleep 0.1; done; {script}', str(gate))
    wait_for(server.log_file(job).exists, "the log")
    return job, gate


def log_latency(database: str) -> Iterator[Figure]:
    lines = 100
    with Taod(database).running() as server, selectors.DefaultSelector() as selector:
        job, gate = gated(server, f"for _ in $(seq {lines}); do date +%s%N; sleep 0.03; done")
        with (
            subprocess.Popen(["tail", "-f", server.log_file(job)], stdout=subprocess.PIPE) as tail,
            follow(server, job) as stream,
        ):
            assert tail.stdout
            ours: list[float] = []
            theirs: list[float] = []
            selector.register(stream, selectors.EVENT_READ, ours)
            selector.register(tail.stdout, selectors.EVENT_READ, theirs)
            gate.touch()
            while len(ours) < lines or len(theirs) < lines:
                for key, _ in selector.select():
                    key.data.extend((time.time_ns() - int(line)) / 1e6 for line in os.read(key.fd, 4096).split())
            tail.terminate()
    median = statistics.median
    yield Figure(
        "A log line to its follower", median(ours), "ms", "tail -f", median(theirs), at_most=20, difference=True
    )


def followers(database: str) -> Iterator[Figure]:
    with Taod(database).running() as server, selectors.DefaultSelector() as selector:
        # More than the kernel will buffer for the stalled one.
        job, gate = gated(server, "for i in $(seq 100); do seq ${i}00000 ${i}08000; sleep 0.05; done")
        checksums = {}
        with follow(server, job, receive_buffer=4096):
            for _ in range(FOLLOWERS - 1):
                checksums[selector.register(follow(server, job), selectors.EVENT_READ).fd] = 0
            gate.touch()
            while selector.get_map():
                for key, _ in selector.select():
                    chunk = os.read(key.fd, MEBIBYTE)
                    checksums[key.fd] = zlib.crc32(chunk, checksums[key.fd])
                    if not chunk:
                        selector.unregister(key.fd)
            peak = memory_mb(server.pid, "VmHWM", source="status")
        whole = list(checksums.values()).count(zlib.crc32(server.log_file(job).read_bytes()))
    yield Figure("1,000 followers, one stalled: got every byte", whole, "followers", at_least=FOLLOWERS - 1)
    yield Figure("1,000 followers, one stalled: peak memory", peak, "MB", at_most=150)


def large_tar(mebibytes: int) -> Iterator[bytes]:
    entry = tarfile.TarInfo("large")
    entry.size = mebibytes * MEBIBYTE
    yield entry.tobuf()
    yield from (bytes(MEBIBYTE) for _ in range(mebibytes))
    yield bytes(1024)


def supervisors(server: Taod) -> Iterator[int]:
    for children in Path(f"/proc/{server.pid}/task").glob("*/children"):
        yield from map(int, children.read_text().split())


def memory(database: str) -> Iterator[Figure]:
    with Taod(database, "max_cpu_jobs = 10").running() as server:
        time.sleep(2)
        before = cpu_seconds(server.pid)
        time.sleep(10)
        yield Figure("Idle: CPU", (cpu_seconds(server.pid) - before) * 10, "% of a core", at_most=0.5)
        idle = memory_mb(server.pid, "Rss")
        yield Figure("Idle: memory", idle, "MB", at_most=30)
        dataset = server.call("POST", "datasets", {})["id"]
        server.call("PUT", f"datasets/{dataset}/archive", data=large_tar(5 * 1024))
        growth = memory_mb(server.pid, "VmHWM", source="status") - idle
        yield Figure("Growth during a 5 GB upload", growth, "MB", at_most=20)
        shutil.rmtree(server.folder / "taod-data" / "users")
        for _ in range(10):
            server.hold()
        private = [memory_mb(pid, "Private_Clean", "Private_Dirty") for pid in supervisors(server)]
        yield Figure("Private memory for each running job", statistics.mean(private), "MB", at_most=2)
