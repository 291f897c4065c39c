"""Runs a network over pictures as they are, each once, whatever the number of ranks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import torch

from . import stopping
from .images import UNREADABLE, read_image
from .index import Sample
from .loading import Batch, Unreadable, load
from .model import AnyTask, Model
from .ranks import Ranks
from .spec import Spec

PIXELS_IN_BATCH = 16 * 224**2


@dataclass
class Predictor:
    model: Model
    task: AnyTask
    spec: Spec
    ranks: Ranks
    unreadable: list[Unreadable] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.model.network.to(self.ranks.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def each(self, samples: Sequence[Sample], with_truth: bool = False) -> Iterator[tuple[int, Any, Any]]:
        """On this rank alone: each readable picture's place in `samples`, its prediction, and its truth."""
        preprocessing = self.model.preprocessing

        def make(places: list[int]) -> Batch:
            pixels, labels, unreadable = [], [], []
            for place in places:
                try:
                    image = read_image(samples[place].path)
                    labels.append((place, image.size, self.task.truth(samples[place]) if with_truth else None))
                    pixels.append(preprocessing.pixels(image))
                except UNREADABLE as error:
                    unreadable.append(Unreadable.of(samples[place], error))
            return Batch(torch.stack(pixels) if pixels else None, labels, unreadable)

        width, height = preprocessing.input_size
        size = min(max(PIXELS_IN_BATCH // (width * height), 1), 64)
        keys = [list(range(first, min(first + size, len(samples)))) for first in range(0, len(samples), size)]
        self.model.network.eval()
        with closing(load(keys, make, self.ranks, self.spec.dataset.workers)) as batches:
            for batch in batches:
                self.unreadable += batch.unreadable
                if stopping.is_asked():
                    return
                if batch.pixels is None:
                    continue
                with torch.no_grad():
                    outputs = self.model.network(preprocessing.normalised(batch.pixels.to(self.ranks.device)))
                for row, (place, image_size, truth) in enumerate(batch.labels):
                    yield place, self.task.predict(outputs, row, image_size, preprocessing), truth

    def gathered(
        self, samples: Sequence[Sample], keep: Callable[[int, Any, Any], Any], with_truth: bool = False
    ) -> dict[int, Any]:
        """With every rank: what `keep` makes of each prediction, by the picture's place in `samples`."""
        ranks, self.unreadable = self.ranks, []
        places = ranks.share(range(len(samples)))
        own = self.each(ranks.share(samples), with_truth)
        kept = {places[at]: keep(places[at], prediction, truth) for at, prediction, truth in own}
        by_rank = ranks.gather((kept, self.unreadable))
        self.unreadable = [each for _, some in by_rank for each in some]
        for each in self.unreadable:
            ranks.say(each.notice)
        return dict(sorted((item for some, _ in by_rank for item in some.items()), key=lambda item: item[0]))

    def outcomes(self, samples: Sequence[Sample]) -> dict[int, Any]:
        def judge(place: int, prediction: Any, truth: Any) -> Any:
            return self.task.judge(prediction, samples[place], truth, len(self.model.classes))

        return self.gathered(samples, judge, with_truth=True)
