"""From keyword arguments to the body of a job's request."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, Union

from . import _project
from ._errors import TaodError
from ._http import Server

StrPath = Union[str, "os.PathLike[str]"]
UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
KINDS = {"model": "models", "dataset": "datasets", "after": "jobs", "from": "jobs"}


def find(server: Server, kind: str, wanted: Any) -> str:
    """The id of one of the `kind`, given as itself, its id, its name or the start of its id."""
    wanted = str(getattr(wanted, "id", wanted))
    if UUID.fullmatch(wanted):
        return str(wanted)
    one = kind.removesuffix("s")
    if not wanted:
        raise TaodError(f"the {one} is empty; give its id, the start of its id, or its name")
    # Of jobs that share a name the newest is meant, and it is listed first.
    listed = server.get(kind, name=wanted, limit=1) if kind == "jobs" else server.get(kind)
    found = [record for record in listed[kind] if record["name"] == wanted]
    if len(found) > 1:
        me = server.get("me")["id"]
        found = [record for record in found if record["owner"] == me] or found
    if not found:
        listed = server.get(kind, id_prefix=wanted, limit=10) if kind == "jobs" else listed
        found = [record for record in listed[kind] if record["id"].startswith(wanted.lower())]
    if not found:
        raise TaodError(f"no {one} has the id or name {wanted!r}")
    if len(found) > 1:
        ids = ", ".join(record["id"] for record in found[:10])
        raise TaodError(f"{wanted!r} fits more than one {one}; give one of these ids: {ids}")
    return str(found[0]["id"])


def job_request(server: Server, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Also sends the files that it names. None stays, since in a rerun it removes a value."""
    request = {"from" if key == "from_" else key: value for key, value in fields.items()}
    for key, value in request.items():
        if key in KINDS and value is not None:
            request[key] = find(server, KINDS[key], value)
        elif isinstance(value, timedelta):
            request[key] = value.total_seconds()
    if isinstance(command := request.get("command"), (list, tuple)):
        request["command"] = [word.as_posix() if isinstance(word, Path) else str(word) for word in command]
    if datasets := request.get("datasets"):
        named = datasets if isinstance(datasets, Mapping) else {"data": datasets}
        request["datasets"] = {name: data and find(server, "datasets", data) for name, data in named.items()}

    needs = request.get("requirements")
    if isinstance(needs, (list, tuple)):
        request["requirements"] = "".join(f"{line}\n" for line in needs)
    elif needs is not None and "\n" not in os.fspath(needs):
        request["requirements"] = _project.requirements(Path(needs))
    if not isinstance(request.get("files"), Mapping) and (files := request.pop("files", None)):
        paths = [files] if isinstance(files, (str, os.PathLike)) else files
        request["project"] = _project.send(server, [Path(path) for path in paths])
    return request
