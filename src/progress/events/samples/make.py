"""Writes the sample folders with the real writers: `python make.py WRITER`, in this folder.

The samples are from torch 2.16, tensorboardX 2.6.5, Lightning 2.6.6, and TensorFlow 2.22 with Keras 3.16 and tf_keras.
"""

import importlib
import sys
from pathlib import Path
from typing import Any


def by_hand(writer: Any) -> None:
    for step, loss in enumerate([0.9, 0.5, 0.1]):
        writer.add_scalar("Loss/train", loss, step * 100)
        writer.add_scalars("acc", {"train": 1 - loss, "val": 0.25 * step}, step)
        writer.add_scalar("no_step", step)
    writer.add_text("note", "0.5", 1)
    writer.add_hparams({"lr": 0.1}, {"hparam/best": 0.75})


def torch() -> None:
    import numpy
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter("torch/runs/first") as writer:
        by_hand(writer)
        writer.add_scalar("new", 0.1, 7, new_style=True)
        writer.add_scalar("double", 1 / 3, 7, new_style=True, double_precision=True)
        writer.add_histogram("weights", numpy.arange(3), 1, bins="auto")
        writer.add_image("picture", numpy.zeros((3, 2, 2)), 1)


def tensorboardx() -> None:
    from tensorboardX import SummaryWriter

    with SummaryWriter("tensorboardx/runs/first") as writer:
        by_hand(writer)


def lightning() -> None:
    import torch
    from lightning import LightningModule, Trainer

    class Model(LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.save_hyperparameters({"lr": 0.1})
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch: Any) -> Any:
            self.log("train_loss", float(self.global_step))
            return self.layer(batch).sum()

        def validation_step(self, batch: Any) -> None:
            self.log("val_loss", 1 / (1 + self.current_epoch))

        def configure_optimizers(self) -> Any:
            return torch.optim.SGD(self.parameters(), 0.1)

    data = torch.utils.data.DataLoader(torch.ones(2, 1))
    trainer = Trainer(max_epochs=2, default_root_dir="lightning", log_every_n_steps=1, enable_checkpointing=False)
    trainer.fit(Model(), data, data)
    for path in Path("lightning").rglob("hparams.yaml"):
        path.unlink()


def fit(package: str, folder: str) -> None:
    import numpy

    keras = importlib.import_module(package)
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    board = keras.callbacks.TensorBoard(f"{folder}/logs/fit", write_graph=False)
    ones = numpy.ones((2, 1))
    model.fit(ones, ones, epochs=2, validation_data=(ones, 2 * ones), callbacks=[board], verbose=0)


def keras2() -> None:
    fit("tf_keras", "keras2")


def keras3() -> None:
    fit("keras", "keras3")


if __name__ == "__main__":
    {writer.__name__: writer for writer in (torch, tensorboardx, lightning, keras2, keras3)}[sys.argv[1]]()
