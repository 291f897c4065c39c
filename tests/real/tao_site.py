"""A server as NVIDIA's clients need one: stand-in trainers, a stand-in for NGC, and data in a real bucket."""

import io
import json
import os
import subprocess
import tarfile
import threading
import uuid
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

STAND_INS = Path(__file__).parents[1] / "stand-ins" / "bin"
# The stand-in waits after its first epoch when it is asked for this many.
ENDLESS = 999


def tar(files):
    """A tar.gz of {name: text}."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text.encode())
            archive.addfile(entry, io.BytesIO(text.encode()))
    return packed.getvalue()


def untar(data):
    """{name: bytes} of an archive's files."""
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        return {entry.name: archive.extractfile(entry).read() for entry in archive if entry.isfile()}


def classification(split):
    return {"classes.txt": "cat\ndog\n", f"images_{split}/cat/1.jpg": "a cat", f"images_{split}/dog/1.jpg": "a dog"}


KITTI = {"images/1.jpg": "a street", "labels/1.txt": "car 0 0 0 1 1 9 9 0 0 0 0 0 0 0\n"}
COCO = {
    "images/1.jpg": "a street",
    "label_map.txt": "car\n",
    "annotations.json": json.dumps({"images": [], "annotations": [], "categories": [{"id": 1, "name": "car"}]}),
}
MASKS = {
    f"{folder}/1.png": "a picture"
    for folder in ("images/train", "images/val", "images/test", "masks/train", "masks/val")
}


class Bucket:
    """The bucket of `rig_up s3`."""

    def __init__(self):
        self.endpoint = os.environ["S3_ENDPOINT"]
        self.details = {
            "cloud_region": "us-east-1",
            "cloud_bucket_name": os.environ["S3_BUCKET"],
            "access_key": os.environ["S3_ACCESS_KEY"],
            "secret_key": os.environ["S3_SECRET_KEY"],
            "endpoint_url": self.endpoint,
        }

    def call(self, key, *options, data=None):
        details = self.details
        command = ["curl", "-fsS", "--noproxy", "*", "--aws-sigv4", f"aws:amz:{details['cloud_region']}:s3"]
        command += ["-u", f"{details['access_key']}:{details['secret_key']}"]
        command += ["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD", *options]
        command += [f"{self.endpoint}/{details['cloud_bucket_name']}/{key.lstrip('/')}"]
        return subprocess.run(command, input=data, stdout=subprocess.PIPE, check=True).stdout

    def store(self, files):
        """Lays a dataset out as NVIDIA's notebooks do, each image folder as an archive. Returns its path."""
        folder, objects, archives = f"/data/{uuid.uuid4()}", {}, {}
        for name, text in files.items():
            if "/" not in name:
                objects[name] = text.encode()
            elif files is MASKS:
                kind, _, inner = name.partition("/")
                archives.setdefault(f"{kind}/{inner.partition('/')[0]}.tar.gz", {})[inner] = text
            else:
                archives.setdefault(f"{name.partition('/')[0]}.tar.gz", {})[name] = text
        for name, data in (objects | {name: tar(inner) for name, inner in archives.items()}).items():
            self.call(f"{folder}/{name}", "-X", "PUT", "--data-binary", "@-", data=data)
        return folder


class Ngc(BaseHTTPRequestHandler):
    """Gives the same few bytes for any pretrained model."""

    def do_GET(self):
        files = ["weights.pth", "weights.hdf5"]
        listing = {"filepath": files, "urls": [f"/signed/{name}" for name in files]}
        body = json.dumps(listing).encode() if self.path.endswith("/files") else b"pretrained"
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def tao_server(start):
    with ThreadingHTTPServer(("127.0.0.1", 0), Ngc) as ngc:
        threading.Thread(target=ngc.serve_forever, daemon=True).start()
        config = f"""
            allow_hosts = ["{urlsplit(Bucket().endpoint).hostname}"]
            ngc_url = "http://127.0.0.1:{ngc.server_port}"

            [pools.local]
            executor = "local"
            runtime = "process"
            gpus = ["0", "1", "2", "3"]
        """
        yield start(config, env={"PATH": f"{STAND_INS}:{os.environ['PATH']}"})
        ngc.shutdown()
