"""What a page of one of TAO's lists costs in a large installation."""

from collections.abc import Iterator

from figures import Figure
from jobs import TRAIN, pending_model, post_many
from taod import Taod
from tools import memory_mb, rate

JOBS, MODELS = 20_000, 5_000
EXPERIMENTS = "/api/v1/orgs/bench/experiments"


def lists(database: str) -> Iterator[Figure]:
    server = Taod(database)
    with server.running():
        jobs = pending_model(server)
        post_many(server, server.request(jobs, TRAIN), JOBS)
        post_many(server, server.request(EXPERIMENTS, {"network_arch": "classification_pyt"}), MODELS - 1)
    if server.postgres:
        server.sql("ANALYZE")

    def milliseconds(path: str) -> float:
        return 1000 / rate(server.request(path), connections=1)

    with server.running():
        native = milliseconds("jobs?limit=100")
        before = memory_mb(server.pid, "VmHWM", source="status")
        for work, path in [("20,000 jobs", jobs), ("5,000 experiments", EXPERIMENTS)]:
            page = milliseconds(f"{path}?size=10")
            yield Figure(f"TAO's page of 10 among {work}", page, "ms", "Our page of 100 jobs", native, at_most=2)
            server.call("GET", f"{path}?size=10&sort=name-ascending")
        growth = memory_mb(server.pid, "VmHWM", source="status") - before
        yield Figure("Growth while paging and sorting them", growth, "MB", at_most=20)
