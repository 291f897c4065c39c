"""Indexing a large COCO set, beside pycocotools loading its annotations."""

import io
import json
import random
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from figures import Figure
from PIL import Image
from taod import Taod
from tools import memory_mb, scratch, timed, wait_for

IMAGES = 100_000
BOXES_EACH = 10
LOAD = """import sys, time
from pycocotools.coco import COCO
began = time.perf_counter()
coco = COCO(sys.argv[1])
print(time.perf_counter() - began)"""


def write_set(folder: Path) -> Path:
    """Whole JPEGs, which differ by a comment. Gives the annotations' file."""
    noise, picture = random.Random(0), io.BytesIO()
    Image.new("RGB", (640, 480)).save(picture, "JPEG")
    start, rest = picture.getvalue()[:2], picture.getvalue()[2:]
    (folder / "images").mkdir()
    images = [{"id": id, "file_name": f"{id:012}.jpg", "width": 640, "height": 480} for id in range(IMAGES)]
    for image in images:
        comment = noise.randbytes(noise.randrange(8, 2000))
        segment = b"\xff\xfe" + (len(comment) + 2).to_bytes(2) + comment
        (folder / "images" / str(image["file_name"])).write_bytes(start + segment + rest)

    def annotation(id: int) -> str:
        box = [round(noise.uniform(5, side), 2) for side in (320, 240, 320, 240)]
        ids = {"id": id, "image_id": noise.randrange(IMAGES), "category_id": noise.randrange(1, 81)}
        return json.dumps(ids | {"bbox": box, "area": round(box[2] * box[3], 2), "iscrowd": 0, "segmentation": []})

    categories = json.dumps([{"id": id, "name": f"class {id}"} for id in range(1, 81)])
    annotations = ", ".join(map(annotation, range(IMAGES * BOXES_EACH)))
    file = folder / "annotations.json"
    file.write_text(f'{{"images": {json.dumps(images)}, "annotations": [{annotations}], "categories": {categories}}}')
    return file


def labels(database: str) -> Iterator[Figure]:
    folder = scratch()
    file = write_set(folder)
    server = Taod(database)
    config = server.folder / "taod.toml"
    config.write_text(f"dataset_roots = [{json.dumps(str(folder))}]\n{config.read_text()}")
    with server.running():
        # With a type, nothing reads its labels before the summary does.
        fields = {"type": "object_detection", "format": "auto", "source": str(folder)}
        path = f"datasets/{server.call('POST', 'datasets', fields)['id']}"
        wait_for(lambda: server.call("GET", path)["state"] == "ready", "the folder to be registered")
        ours = timed(lambda: server.call("GET", f"{path}/summary"))
        peak, found = memory_mb(server.pid, "VmHWM", source="status"), server.call("GET", f"{path}/summary")["labels"]
    if (found["images"], sum(found["classes"].values())) != (IMAGES, IMAGES * BOXES_EACH):
        raise RuntimeError(f"the set was misread: {found}")
    theirs = float(subprocess.check_output([sys.executable, "-c", LOAD, file]).split()[-1])
    yield Figure("Index 100,000 images with a million boxes", ours, "s", "pycocotools, loading", theirs, at_most=1)
    yield Figure("The server's peak memory meanwhile", peak, "MB", at_most=300)
