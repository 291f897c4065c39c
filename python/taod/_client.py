"""The way in."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from . import _training
from ._errors import TaodError
from ._http import Server
from ._job import Job
from ._records import Dataset, Model
from ._requests import StrPath, find, job_request
from ._terminal import remark
from ._training import Run
from ._upload import Source


class Client:
    """A taod server, as one user sees it.

    `url` is by default `TAOD_URL`, or http://127.0.0.1:8470. `key` is by default `TAOD_KEY`; for a server on a
    loopback address it can also come from `admin.key` in `TAOD_STATE_DIR`, `TAOD_DATA_DIR` or `./taod-data`. If a
    server that has answered goes away, a call keeps trying for `retry_seconds`: `TAOD_RETRY_SECONDS`, or 600.

    A job, dataset or model can be given as the object, its id, its name or the start of its id.
    """

    def __init__(self, url: str | None = None, key: str | None = None, *, retry_seconds: float | None = None) -> None:
        self._server = Server(url, key, retry_seconds)
        self.url = self._server.url

    def __repr__(self) -> str:
        return f"<Client {self.url}>"

    def upload(
        self,
        path: StrPath,
        *,
        name: str | None = None,
        type: str | None = None,
        format: str | None = None,
        dataset: Dataset | str | None = None,
        into: str | None = None,
        replace: bool = False,
        sync: bool = False,
        encoding: str | None = None,
    ) -> Dataset:
        """Makes a dataset of a folder, a zip or tar archive or one file, or adds to `dataset`.

        The `format` is `auto` by default, so the server reads whatever labels it finds. `into` is a folder of the
        dataset. `replace` replaces files that came from another folder, and `sync` also deletes those that `path`
        lacks. `encoding` is that of the names in a zip from Windows. An upload goes on where it was after a broken
        connection, and also when it is called again within a day.
        """
        if dataset is not None and (name or type or format):
            raise TaodError("`name`, `type` and `format` are for a new dataset; leave them out, or leave out `dataset`")
        if sync and dataset is None:
            raise TaodError("`sync` needs the `dataset` that is to match the folder")
        server, source = self._server, Source(Path(path), left_out=[".git"])
        options = {"into": into, "replace": replace or None, "sync": sync or None, "encoding": encoding}
        if dataset is not None:
            reply = source.send(server, find(server, "datasets", dataset), **options)
            for change in "replaced", "removed":
                if count := reply[f"{change}_count"]:
                    remark(f"{change} {count} file(s): {', '.join(reply[change][:10])}")
            return Dataset(server, reply)
        fields = _given(name=name or source.name, type=type, format=format or (None if type == "files" else "auto"))
        # An earlier call that was cut short has left its dataset empty.
        for known in server.get("datasets", owner=server.get("me")["id"])["datasets"]:
            if known["state"] == "empty" and all(known[key] == value for key, value in fields.items()):
                return Dataset(server, source.send(server, known["id"], **options))
        return Dataset(server, source.send_to_new(server, server.change("POST", "datasets", fields)["id"], **options))

    def submit(
        self,
        command: Sequence[StrPath | float] | None = None,
        *,
        files: StrPath | Sequence[StrPath] | Mapping[str, str] | None = None,
        requirements: StrPath | Sequence[str] | None = None,
        datasets: Mapping[str, Dataset | str] | Dataset | str | None = None,
        model: Model | str | None = None,
        action: str | None = None,
        spec: Mapping[str, Any] | None = None,
        after: Job | str | None = None,
        from_: Job | str | None = None,
        name: str | None = None,
        gpus: int | None = None,
        env: Mapping[str, str | float] | None = None,
        time_limit: float | str | timedelta | None = None,
        search: Mapping[str, Any] | None = None,
        **fields: Any,
    ) -> Job:
        """Queues a command, or a model's action, and gives the job at once.

        `files` are the files and folders for the command's working folder, less what `.gitignore` and `.taodignore`
        name; a mapping gives text files by name. `requirements` is a pip requirements file, or a list of its lines.
        One dataset by itself is called `data`. The job starts `after` one that must succeed, or `from_` one that has
        stopped in any way. `fields` are the other fields of `POST /jobs`, such as `pool`, `image` and `nodes`.
        """
        request = _given(command=command, files=files, requirements=requirements, datasets=datasets, model=model)
        request |= _given(action=action, spec=spec, after=after, from_=from_, name=name, gpus=gpus, env=env)
        request |= _given(time_limit=time_limit, search=search, **fields)
        return Job(self._server, self._server.create_job("jobs", job_request(self._server, request)))

    def train(
        self,
        path: StrPath,
        *,
        task: str | None = None,
        network: str | None = None,
        name: str | None = None,
        spec: Mapping[str, Any] | None = None,
        gpus: int | None = None,
        pool: str | None = None,
        output: StrPath | None = None,
    ) -> Run:
        """Uploads labelled images, trains, evaluates, exports and downloads, as `taod train` does.

        `task` is `classification`, `detection` or `segmentation`, by default what the labels are for. The files go to
        `output`, or to `taod-results/NAME`. Interrupting it leaves the jobs running, and the same call picks them
        up. Raises JobFailed if one of them fails.
        """
        folder, settings = None if output is None else Path(output), _training.settings(spec, gpus, pool)
        return _training.train(self._server, Path(path), task, network, name, folder, settings)

    def predict(
        self,
        model: Run | Model | str,
        path: StrPath,
        *,
        spec: Mapping[str, Any] | None = None,
        gpus: int | None = None,
        pool: str | None = None,
        output: StrPath | None = None,
    ) -> Run:
        """Runs a trained model on a folder, an archive or one image, as `taod predict` does."""
        folder, settings = None if output is None else Path(output), _training.settings(spec, gpus, pool)
        trained = model.model if isinstance(model, Run) else model
        return _training.predict(self._server, trained, Path(path), folder, settings)

    def create_model(self, name: str, network: str, **fields: Any) -> Model:
        """A network and its data. `fields` are those of `POST /models`, such as `train_datasets=[dataset]`."""
        for key, value in _given(**fields).items():
            if key == "train_datasets":
                fields[key] = [find(self._server, "datasets", one) for one in value]
            elif key.endswith("_dataset"):
                fields[key] = find(self._server, "datasets", value)
        return Model(self._server, self._server.change("POST", "models", {"name": name, "network": network, **fields}))

    def job(self, job: str) -> Job:
        """The job with this id, name or start of an id. Of several with one name it gives the newest."""
        return Job(self._server, self._look_up("jobs", job))

    def dataset(self, dataset: str) -> Dataset:
        """The dataset with this id, name or start of an id."""
        return Dataset(self._server, self._look_up("datasets", dataset))

    def model(self, model: str) -> Model:
        """The model with this id, name or start of an id."""
        return Model(self._server, self._look_up("models", model))

    def _look_up(self, kind: str, wanted: str) -> Any:
        return self._server.get(f"{kind}/{find(self._server, kind, wanted)}")

    def jobs(self, limit: int = 100, **filters: Any) -> list[Job]:
        """The newest jobs. `filters` are those of `GET /jobs`, such as `state="running"` or `search=job`."""
        query = {key: getattr(value, "id", value) for key, value in filters.items()}
        jobs: list[Job] = []
        while len(jobs) < limit:
            page = self._server.get("jobs", limit=min(limit - len(jobs), 1000), **query)
            jobs += [Job(self._server, job) for job in page["jobs"]]
            if not page["next"]:
                break
            query["cursor"] = page["next"]
        return jobs

    def request(self, method: str, path: str, body: Any = None, /, **query: Any) -> Any:
        """The JSON reply of any other route below /taod/v1, as in `request("GET", "pools")`."""
        if method.upper() == "GET":
            return self._server.get(path, **query)
        return self._server.change(method, path, body, **query)


def _given(**fields: Any) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}
