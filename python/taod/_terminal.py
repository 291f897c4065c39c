"""Remarks and progress bars. They go to standard error, so a script's own output stays clean."""

from __future__ import annotations

import re
import sys
from typing import Any

from tqdm import tqdm


def in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


def printable(text: str) -> str:
    """Names come from other users, so nothing in them reaches the terminal as a control."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)


def remark(text: str) -> None:
    tqdm.write(f"taod: {printable(text)}", file=sys.stderr)


def progress_bar(doing: str, total: int, **options: Any) -> tqdm[Any]:
    """Of bytes by default. Drawn only on a terminal or in a notebook, and only for what takes a while."""
    options = {"unit": "B", "unit_scale": True, "delay": 0.5, "leave": False, **options}
    return tqdm(desc=doing, total=total, disable=False if in_notebook() else None, **options)
