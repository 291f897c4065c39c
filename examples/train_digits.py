#!/usr/bin/env python3
# /// script
# requires-python = ">=3.10"
# dependencies = ["pillow", "requests", "scikit-learn"]
# ///
"""Trains an image classifier on a taod server, from upload to ONNX file, over plain HTTP.

    pip install pillow requests scikit-learn
    python train_digits.py

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak
(UCI Machine Learning Repository, CC BY 4.0): 1,797 images, of which every fifth is held out.
"""

import argparse
import codecs
import io
import os
import sys
import tarfile
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import requests
from PIL import Image
from sklearn.datasets import load_digits


class Taod:
    def __init__(self, url: str, key: str) -> None:
        self.url = url.rstrip("/")
        self.headers = {"Authorization": f"Bearer {key}"}

    def call(self, method: str, path: str, **options: Any) -> requests.Response:
        try:
            response = requests.request(method, f"{self.url}/taod/v1{path}", headers=self.headers, **options)
        except requests.ConnectionError:
            sys.exit(f"No server answers at {self.url}. Start one with `taod serve`, or set TAOD_URL.")
        if not response.ok:
            sys.exit(f"{method} {path}: {response.status_code} {response.text}")
        return response

    def create(self, path: str, **fields: Any) -> str:
        return str(self.call("POST", path, json=fields).json()["id"])

    def upload_digits(self, split: str) -> str:
        dataset = self.create("/datasets", name=f"digits-{split}", type="image_classification", format="default")
        self.call("PUT", f"/datasets/{dataset}/archive", data=digits_archive(split))
        return dataset

    def run(self, **request: Any) -> str:
        """Submits a job, shows its log as it is written, and returns its id once it has succeeded."""
        job_id = self.create("/jobs", **request)
        print(f"\n== {request['action']}: {self.url}/#/jobs/{job_id}", flush=True)
        log = self.call("GET", f"/jobs/{job_id}/logs?follow=true", stream=True)
        for text in codecs.iterdecode(log.iter_content(chunk_size=None), "utf-8", errors="replace"):
            print(text, end="", flush=True)
        job = self.call("GET", f"/jobs/{job_id}?wait=60").json()
        if job["state"] != "succeeded":
            sys.exit(f"The job is {job['state']}: {job['failure']}")
        return job_id

    def download(self, job_id: str, name: str, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        target = folder / Path(name).name
        with target.open("wb") as file:
            file.writelines(self.call("GET", f"/jobs/{job_id}/files/{name}", stream=True).iter_content(1 << 20))
        print(f"Downloaded {target}")


def digits_archive(split: str) -> bytes:
    """A tar.gz in TAO's classification layout, images_SPLIT/CLASS/IMAGE.png."""
    digits = load_digits()
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for index, (pixels, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
            if (index % 5 != 0) != (split == "train"):
                continue
            png = io.BytesIO()
            Image.fromarray((pixels * 255 / 16).astype("uint8")).save(png, "PNG")
            entry = tarfile.TarInfo(f"images_{split}/{digit}/{index:04}.png")
            entry.size = png.tell()
            archive.addfile(entry, io.BytesIO(png.getvalue()))
    return packed.getvalue()


def find_key(url: str) -> str:
    saved = Path("taod-data/admin.key")
    if key := os.environ.get("TAOD_KEY"):
        return key
    if saved.exists() and urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1"):
        return saved.read_text().strip()
    sys.exit("Set TAOD_KEY to your key. A new server saves its admin's key as taod-data/admin.key.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpus", type=int, help="GPUs to train on (default: one, if the server has any)")
    parser.add_argument("--device", choices=["auto", "cuda", "cpu"], default="auto")
    parser.add_argument("--output", type=Path, default=Path("digits-results"), help="folder for the downloads")
    arguments = parser.parse_args()
    url = os.environ.get("TAOD_URL", "http://127.0.0.1:8470")
    taod = Taod(url, find_key(url))

    model = taod.create(
        "/models",
        name="digits",
        network="classification_timm",
        train_datasets=[taod.upload_digits("train")],
        eval_dataset=taod.upload_digits("val"),
        inference_dataset=taod.upload_digits("test"),
    )
    device = {"device": arguments.device}
    spec = {**device, "dataset": {"image_size": 32}, "train": {"num_epochs": 3}}
    train = taod.run(model=model, action="train", spec=spec, gpus=arguments.gpus)
    taod.download(train, "train/model_epoch_003.pth", arguments.output)

    # `after` names the job whose checkpoint these start from.
    for action, result in [
        ("evaluate", "evaluate/results.json"),
        ("export", "export/model.onnx"),
        ("inference", "inference/result.csv"),
    ]:
        taod.download(taod.run(model=model, action=action, spec=device, after=train), result, arguments.output)


if __name__ == "__main__":
    main()
