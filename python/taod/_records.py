"""Datasets and models."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ._download import download, download_file
from ._http import Server
from ._requests import StrPath


class Record:
    """Something on the server. `record["key"]` gives any field of the API's reply, and `data` all of them."""

    _kind = ""

    def __init__(self, server: Server, data: dict[str, Any]) -> None:
        self._server, self._data = server, data
        self.id: str = data["id"]
        self.name: str = data["name"]
        self._route = f"{self._kind}/{self.id}"

    @property
    def data(self) -> dict[str, Any]:
        """The API's reply."""
        return self._data

    def __getitem__(self, key: str) -> Any:
        return self.data[key]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Record) and other._route == self._route

    def __hash__(self) -> int:
        return hash(self._route)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id[:8]} {self.name!r}>"

    def delete(self) -> None:
        """Deletes it from the server, with its files."""
        self._server.change("DELETE", self._route)


class WithFiles(Record):
    def files(self) -> list[str]:
        """The paths of its files, sorted."""
        return [file["path"] for file in self._server.get(f"{self._route}/files")["files"]]

    def download(self, folder: StrPath, *paths: str) -> Path:
        """Saves its files, or only these files and folders, into `folder`, and gives that.

        A file that is there with the same size and time is kept, and any other is replaced. A download goes on where
        it was after a broken connection, and also when it is called again.
        """
        return download(self._server, self._route, Path(folder), paths)

    def download_file(self, path: str, target: StrPath) -> Path:
        """Saves one of its files as `target`, in the same way, and gives that."""
        return download_file(self._server, self._route, path, Path(target))


class Dataset(WithFiles):
    """Files that jobs read."""

    _kind = "datasets"

    def summary(self) -> dict[str, Any]:
        """Its counts of files and images, and under `labels` its classes, splits and problems."""
        return dict(self._server.get(f"{self._route}/summary"))


class Model(Record):
    """A network, and the datasets to train it on."""

    _kind = "models"
