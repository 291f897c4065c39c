#!/usr/bin/env python3
"""Trains an image classifier on a taod server, from upload to ONNX file.

    pip install ./python pillow scikit-learn
    python examples/train_digits.py

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak
(UCI Machine Learning Repository, CC BY 4.0): 1,797 images, of which every fifth is held out.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

from PIL import Image
from sklearn.datasets import load_digits
from taod import Client, Dataset, Job, TaodError


def upload_digits(taod: Client, split: str) -> Dataset:
    """In TAO's classification layout, images_SPLIT/CLASS/IMAGE.png."""
    digits = load_digits()
    with tempfile.TemporaryDirectory() as scratch:
        images = Path(scratch, f"images_{split}")
        for index, pixels in enumerate(digits.images):
            if (index % 5 != 0) == (split == "train"):
                file = images / str(digits.target[index]) / f"{index:04}.png"
                file.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray((pixels * 255 / 16).astype("uint8")).save(file)
        return taod.upload(images, name=f"digits-{split}", type="image_classification", format="default")


def run(taod: Client, result: str, output: Path, **request: Any) -> Job:
    """Submits a job, shows its log as it is written, and saves one of its results in `output`."""
    job = taod.submit(**request)
    print(f"\n== {request['action']}: {job.url}", flush=True)
    for line in job.logs(follow=True):
        print(line, flush=True)
    job.wait(check=True)
    print("Downloaded", job.download_file(result, output / Path(result).name))
    return job


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpus", type=int, help="GPUs to train on (default: one, if the server has any)")
    parser.add_argument("--device", choices=["auto", "cuda", "cpu"], default="auto")
    parser.add_argument("--output", type=Path, default=Path("digits-results"), help="folder for the downloads")
    arguments = parser.parse_args()

    taod = Client()
    model = taod.create_model(
        "digits",
        "classification_timm",
        train_datasets=[upload_digits(taod, "train")],
        eval_dataset=upload_digits(taod, "val"),
        inference_dataset=upload_digits(taod, "test"),
    )
    device, output = {"device": arguments.device}, arguments.output
    spec = {**device, "dataset": {"image_size": 32}, "train": {"num_epochs": 3}}
    train = run(taod, "train/model_epoch_003.pth", output, model=model, action="train", spec=spec, gpus=arguments.gpus)

    # `after` names the job whose checkpoint these start from.
    for action, result in [
        ("evaluate", "evaluate/results.json"),
        ("export", "export/model.onnx"),
        ("inference", "inference/result.csv"),
    ]:
        run(taod, result, output, model=model, action=action, spec=device, after=train)


if __name__ == "__main__":
    try:
        main()
    except TaodError as error:
        sys.exit(str(error))
