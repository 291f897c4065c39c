"""From a detector's many boxes to one for each object, the same way in PyTorch and in its ONNX file."""

import numpy
import onnx
import onnx.parser
import torch
from numpy.typing import NDArray
from torchvision import ops

from .detector import Outputs

MIN_SCORE = 0.05
MOST_OVERLAP = 0.6
MOST_OF_A_CLASS = 300
NETWORK_OUTPUTS = ["all_boxes", "fit_logits", "class_logits", "points"]

# A row for each box, the surest first: class, left, top, right, bottom, score.
Found = NDArray[numpy.float64]

IN_ONNX = f"""
final (float[B, P, 4] all_boxes, float[B, P] fit_logits, float[B, P, C] class_logits)
    => (float[found, 4] boxes, float[found] scores, int64[found] labels, int64[found] image) {{
    final_0 = Constant<value_int = 0>()
    final_1 = Constant<value_int = 1>()
    final_axis = Constant<value_ints = [1]>()
    final_box_columns = Constant<value_ints = [0, 2]>()
    final_most = Constant<value_ints = [{MOST_OF_A_CLASS}]>()
    final_overlap = Constant<value_floats = [{MOST_OVERLAP}]>()
    final_least = Constant<value_floats = [{MIN_SCORE}]>()
    final_fits = Sigmoid(fit_logits)
    final_fit_rows = Unsqueeze(final_fits, final_axis)
    final_chances = Softmax<axis = 2>(class_logits)
    final_chance_rows = Transpose<perm = [0, 2, 1]>(final_chances)
    final_scores = Mul(final_chance_rows, final_fit_rows)
    final_kept = NonMaxSuppression(all_boxes, final_scores, final_most, final_overlap, final_least)
    final_places = Gather<axis = 1>(final_kept, final_box_columns)
    boxes = GatherND(all_boxes, final_places)
    scores = GatherND(final_scores, final_kept)
    labels = Gather<axis = 1>(final_kept, final_1)
    image = Gather<axis = 1>(final_kept, final_0)
}}
"""


def in_pytorch(outputs: Outputs, row: int) -> Found:
    boxes, fits, labels = (each[row] for each in outputs[:3])
    all_scores = fits.sigmoid()[:, None] * labels.softmax(1)
    found = [torch.empty(0, 6, device=boxes.device)]
    for label in (all_scores > MIN_SCORE).any(0).nonzero().flatten().tolist():
        likely = all_scores[:, label] > MIN_SCORE
        rows = torch.column_stack([torch.full_like(fits, label), boxes, all_scores[:, label]])[likely]
        found.append(rows[ops.nms(rows[:, 1:5], rows[:, 5], MOST_OVERLAP)[:MOST_OF_A_CLASS]])
    rows = torch.cat(found)
    return rows[rows[:, 5].argsort(descending=True, stable=True)].double().cpu().numpy()


def add_to(model: onnx.ModelProto) -> None:
    ending = onnx.parser.parse_graph(IN_ONNX)
    model.graph.node.extend(ending.node)
    for unused in [each for each in model.graph.initializer if each.name == "points"]:
        model.graph.initializer.remove(unused)
    del model.graph.output[:]
    model.graph.output.extend(ending.output)
