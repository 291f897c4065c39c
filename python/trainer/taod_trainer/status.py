"""Progress lines in TAO's status.json format, from which the server draws its curves."""

import json
from datetime import datetime
from pathlib import Path
from typing import Literal


def report(
    results: Path, status: Literal["STARTED", "RUNNING", "SUCCESS", "FAILURE"], message: str, **fields: object
) -> None:
    now = datetime.now()
    line = {
        "date": f"{now.month}/{now.day}/{now.year}",
        "time": f"{now.hour}:{now.minute:02}:{now.second:02}",
        "status": status,
        "verbosity": "ERROR" if status == "FAILURE" else "INFO",
        "message": message,
        **fields,
    }
    results.mkdir(parents=True, exist_ok=True)
    with (results / "status.json").open("a+b") as file:
        # An attempt that was killed may have left half a line, which would spoil this one too.
        if file.tell() > 0:
            file.seek(-1, 2)
            if file.read(1) != b"\n":
                file.write(b"\n")
        file.write(json.dumps(line).encode() + b"\n")
