"""Results are written whole or not at all."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def written_whole(path: Path) -> Iterator[Path]:
    """A path to write to, which takes the name `path` only when it is complete and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(".partial")
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: dict[str, object] | list[dict[str, object]]) -> None:
    """With a line for each member, which stays readable beside a large matrix."""
    if isinstance(content, dict):
        text = "{\n" + ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in content.items()) + "\n}"
    else:
        text = "[\n" + ",\n".join(f"  {json.dumps(row)}" for row in content) + "\n]"
    with written_whole(path) as partial:
        partial.write_text(text + "\n")
