"""A one-stage detector with no anchors, and its loss.

Each point of a feature pyramid gives a box, how well that fits an object, and the object's class. Keeping the last
two apart lets every class learn from every other's boxes, which matters most when there are few pictures.
"""

import math
from collections import OrderedDict
from functools import partial

import torch
from torch import Tensor, nn
from torchvision import ops

from ..index import REGION
from .encoder import Encoder

STRIDES = (8, 16, 32)
CHANNELS = 96
# Before training, a box is this many strides wide.
FIRST_SIZE = 4
POINTS_FOR_BOX = 10
# In strides from a box's centre.
REACH = 2
BOX_WEIGHT = 3

# Boxes as corners, the logits of their fit, the logits of their classes, and each point's x, y and stride.
Outputs = tuple[Tensor, Tensor, Tensor, Tensor]


class Detector(nn.Module):
    def __init__(self, backbone: str, classes: int, download: bool) -> None:
        super().__init__()
        self.encoder = Encoder(backbone, len(STRIDES), download)
        norm = partial(nn.GroupNorm, 16)
        self.pyramid = ops.FeaturePyramidNetwork(self.encoder.channels, CHANNELS, norm_layer=norm)
        layer = partial(ops.Conv2dNormActivation, CHANNELS, CHANNELS, norm_layer=norm, activation_layer=nn.SiLU)
        self.tower = nn.Sequential(nn.SiLU(), layer(), layer())
        self.boxes, self.labels = nn.Conv2d(CHANNELS, 5, 1), nn.Conv2d(CHANNELS, classes, 1)
        nn.init.normal_(self.boxes.weight, std=0.01)
        self.boxes.bias = nn.Parameter(torch.tensor([0, 0, 0, 0, math.log(0.01)]))

    def forward(self, images: Tensor) -> Outputs:
        features = OrderedDict(zip(map(str, STRIDES), self.encoder(images), strict=True))
        levels = [self.tower(level) for level in self.pyramid(features).values()]
        points = torch.cat([_points(level, stride) for level, stride in zip(levels, STRIDES, strict=True)])
        raw, labels = (
            torch.cat([head(level).flatten(2) for level in levels], 2).transpose(1, 2).float()
            for head in (self.boxes, self.labels)
        )
        centres = points[:, :2] + raw[..., :2] * points[:, 2:]
        halves = raw[..., 2:4].clamp(max=6).exp() * points[:, 2:] * (FIRST_SIZE / 2)
        return torch.cat([centres - halves, centres + halves], 2), raw[..., 4], labels, points


def loss(outputs: Outputs, truths: list[Tensor]) -> Tensor:
    """`truths` has a row of `index.Box` for each box of each picture."""
    boxes, fits, labels, points = outputs
    targets = [_assign(boxes[row], fits[row], labels[row], points, truth) for row, truth in enumerate(truths)]
    matched, wanted, counted = (torch.stack(each) for each in zip(*targets, strict=True))
    chosen = wanted > 0
    true_labels, shares = matched[chosen][:, 0].long(), wanted[chosen]
    # A rare class shares its pictures with common ones, so drawing those more often cannot help it.
    rarities = shares.new_zeros(labels.shape[2]).index_add(0, true_labels, shares)[true_labels].clamp(min=1).rsqrt()
    rarities = rarities * shares.sum() / (rarities * shares).sum()
    weights = counted.float().masked_scatter(chosen, rarities)
    fit_loss = nn.functional.binary_cross_entropy_with_logits(fits, wanted, weights, reduction="sum")
    box_loss = ops.complete_box_iou_loss(boxes[chosen], matched[chosen][:, 1:5])
    class_loss = nn.functional.cross_entropy(labels[chosen], true_labels, reduction="none")
    total: Tensor = fit_loss + ((BOX_WEIGHT * box_loss + class_loss) * shares * rarities).sum()
    return total / wanted.sum().clamp(min=1)


@torch.no_grad()
def _assign(
    boxes: Tensor, fits: Tensor, labels: Tensor, points: Tensor, truth: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """For each point: its true box, the fit that it should give, and whether it counts.

    A box goes to the points near its centre that predict it best, as in TOOD (Feng et al., 2021).
    """
    distances = (points[None, :, :2] - (truth[:, None, 1:3] + truth[:, None, 3:5]) / 2).abs()
    is_inside = (distances < (truth[:, None, 3:5] - truth[:, None, 1:3]) / 2).all(2)
    is_region = truth[:, 5] == REGION
    counted = ~is_inside[is_region].any(0)
    truth, is_inside, strides = truth[~is_region], is_inside[~is_region], (distances.amax(2) / points[:, 2])[~is_region]
    if len(truth) == 0:
        return truth.new_zeros(len(points), 6), torch.zeros_like(fits), counted

    # A small box may hold no point, but its centre lies in some point's cell.
    is_near = (is_inside & (strides <= REACH)) | (strides <= 0.5)
    overlaps = ops.box_iou(truth[:, 1:5], boxes) * is_near
    scores = fits.sigmoid() * labels.softmax(1).T[truth[:, 0].long()]
    merits = overlaps.double() ** 4 * scores.sqrt()
    least = merits.topk(min(POINTS_FOR_BOX, len(points)), 1).values[:, -1:]
    overlaps = overlaps * (merits >= least)
    owners = overlaps.argmax(0)
    is_owned = (owners == torch.arange(len(truth), device=truth.device)[:, None]) & (overlaps > 0)
    merits = merits * is_owned
    # The best point of a box should give its overlap, and the others less. The floor lets a hard box be learnt at all.
    best_overlaps = (overlaps * is_owned).amax(1, keepdim=True).clamp(min=0.3)
    wanted = (merits / merits.amax(1, keepdim=True).clamp(min=1e-30) * best_overlaps).amax(0).float()
    return truth[owners], wanted, counted | (wanted > 0)


def _points(level: Tensor, stride: int) -> Tensor:
    ys, xs = torch.meshgrid(*(torch.arange(length, device=level.device) for length in level.shape[2:]), indexing="ij")
    return torch.stack([xs + 0.5, ys + 0.5, torch.ones_like(xs + 0.5)], 2).flatten(0, 1) * stride
