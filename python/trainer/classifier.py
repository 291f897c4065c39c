"""A timm network with what is needed to use it, and its checkpoint files."""

import difflib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import timm
import torch
from timm.data.config import resolve_model_data_config
from timm.models import load_state_dict

from errors import TrainerError
from images import Preprocessing
from spec import ModelSpec


@dataclass(frozen=True)
class Classifier:
    network: torch.nn.Module
    backbone: str
    classes: list[str]
    preprocessing: Preprocessing


@dataclass(frozen=True)
class Checkpoint:
    classifier: Classifier
    epoch: int
    optimizer: dict[str, Any]


def new_classifier(spec: ModelSpec, classes: list[str], image_size: int) -> Classifier:
    download = spec.pretrained and spec.pretrained_path is None
    network = _create_network(spec.backbone, len(classes), image_size, download)
    if spec.pretrained_path is not None:
        _load_matching_weights(network, Path(spec.pretrained_path), spec.backbone)
    config = resolve_model_data_config(network)
    preprocessing = Preprocessing(image_size, list(config["mean"]), list(config["std"]))
    return Classifier(network, spec.backbone, classes, preprocessing)


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    classifier = checkpoint.classifier
    content = {
        "state_dict": classifier.network.state_dict(),
        "backbone": classifier.backbone,
        "classes": classifier.classes,
        "preprocessing": asdict(classifier.preprocessing),
        "epoch": checkpoint.epoch,
        "optimizer": checkpoint.optimizer,
    }
    with written_whole(path) as partial, partial.open("wb") as file:
        torch.save(content, file)


def load_checkpoint(path: Path) -> Checkpoint:
    if not path.is_file():
        raise TrainerError(f"the checkpoint {path} does not exist")
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
        backbone, classes = content["backbone"], content["classes"]
        preprocessing = Preprocessing(**content["preprocessing"])
        network = _create_network(backbone, len(classes), preprocessing.size, download=False)
        network.load_state_dict(content["state_dict"])
        return Checkpoint(Classifier(network, backbone, classes, preprocessing), content["epoch"], content["optimizer"])
    except Exception as error:
        raise TrainerError(f"{path} is damaged or is not a checkpoint of classification_timm: {error!r}") from error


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


def _create_network(backbone: str, class_count: int, image_size: int, download: bool) -> torch.nn.Module:
    name = backbone.removeprefix("timm/")
    # This also keeps out timm's `local-dir:` and `hf-hub:` names, which would read any folder or repository.
    if ":" in name or not timm.is_model(name):
        close = difflib.get_close_matches(name, timm.list_models())
        hint = f"; did you mean {' or '.join(close)}?" if close else ", such as resnet18 or resnet50.a1_in1k"
        raise TrainerError(f"model.backbone {backbone!r} is not the name of a timm model{hint}")
    options: dict[str, Any] = {}
    config = timm.get_pretrained_cfg(name)
    if config is not None and config.fixed_input_size:
        options["img_size"] = image_size
    try:
        network: torch.nn.Module = timm.create_model(name, pretrained=download, num_classes=class_count, **options)
    except Exception as error:
        if not download:
            raise
        raise TrainerError(
            f"could not download pretrained weights for {backbone} from Hugging Face: {error}\n"
            "Check the server's proxy and HF_* settings, or set model.pretrained to false"
        ) from error
    return network


def _load_matching_weights(network: torch.nn.Module, path: Path, backbone: str) -> None:
    """Loads all but the tensors of another shape, which are those of a head for other classes."""
    try:
        weights = load_state_dict(str(path), weights_only=True)
    except Exception as error:
        raise TrainerError(f"cannot read the weights {path} (model.pretrained_path): {error!r}") from error
    own = network.state_dict()
    matching = {key: value for key, value in weights.items() if key in own and own[key].shape == value.shape}
    fresh = [key for key in own if key not in matching and not key.endswith("num_batches_tracked")]
    if len(fresh) > len(own) // 10:
        raise TrainerError(
            f"the weights {path} do not fit {backbone}: {len(fresh)} of its {len(own)} tensors are missing or of "
            "another shape. Set model.backbone to the network that they were made for"
        )
    network.load_state_dict(matching, strict=False)
