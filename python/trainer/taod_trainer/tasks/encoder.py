"""A timm network as the first half of a detector or a segmenter."""

import segmentation_models_pytorch as smp
from torch import Tensor, nn

from errors import TrainerError

from .. import backbones


class Encoder(nn.Module):
    """Gives the features of its coarsest `levels`, which end at a stride of 32."""

    def __init__(self, backbone: str, levels: int, download: bool) -> None:
        super().__init__()
        if backbones.has_fixed_size(backbone):
            raise _unfit(backbone, "it takes pictures of one size only")
        try:
            self.features = smp.encoders.get_encoder(f"tu-{backbone}", weights=download or None)
        except (ValueError, AssertionError) as error:
            raise _unfit(backbone, str(error)) from error
        self.channels: list[int] = self.features.out_channels[-levels:]
        # A few of a ConvNeXt's channels are a hundred times the others, and would drown them for many epochs.
        self.norms = nn.ModuleList(nn.BatchNorm2d(channels) for channels in self.channels)

    def forward(self, images: Tensor) -> list[Tensor]:
        features = self.features(images)[-len(self.norms) :]
        return [norm(level) for norm, level in zip(self.norms, features, strict=True)]


def _unfit(backbone: str, reason: str) -> TrainerError:
    return TrainerError(
        f"model.backbone {backbone} cannot be used for boxes or masks: {reason}. "
        "Choose a convolutional network, such as convnext_tiny or resnet50"
    )
