"""One line of the report."""

from dataclasses import dataclass


@dataclass
class Figure:
    work: str
    ours: float
    unit: str
    #: What it is compared with, and that one's figure.
    peer: str = ""
    theirs: float | None = None
    #: Bounds on the ratio to the peer; with no peer, on the figure itself.
    at_least: float | None = None
    at_most: float | None = None
    #: Compare by difference instead of by ratio.
    difference: bool = False

    def row(self, database: str) -> str:
        result, sign = self.ours, f" {self.unit}"
        if self.theirs is not None and self.difference:
            result = self.ours - self.theirs
        elif self.theirs is not None:
            result, sign = self.ours / self.theirs, "×"
        met = (self.at_least is None or result >= self.at_least) and (self.at_most is None or result <= self.at_most)
        target = f"≥ {self.at_least:g}" if self.at_least is not None else f"≤ {self.at_most:g}"
        peer = "" if self.theirs is None else f"{self.peer}: {show(self.theirs)}"
        ours = f"{show(self.ours)} {self.unit}"
        cells = [self.work, database, ours, peer, show(result) + sign, target + sign, "yes" if met else "NO"]
        return f"| {' | '.join(cells)} |"


def show(number: float) -> str:
    return f"{number:,.0f}" if abs(number) >= 100 else f"{number:.3g}"
