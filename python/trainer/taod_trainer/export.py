"""The `export` action: an ONNX file that states its own preprocessing, and that has been run and compared."""

import json
import logging
import warnings
from contextlib import suppress

import onnx
import onnxruntime
import torch

from errors import TrainerError

from . import checkpoints
from .files import written_whole
from .images import UNREADABLE, Preprocessing, read_image
from .index import Index
from .model import AnyTask, Model
from .ranks import Ranks
from .spec import Spec, required

PICTURES_COMPARED = 3
MOST_DIFFERENCE = 0.02


def export(task: AnyTask, spec: Spec, ranks: Ranks) -> None:
    if not ranks.is_first:
        return
    model = checkpoints.load(required(spec.export.checkpoint, "export.checkpoint"), task).model
    model.network.eval()
    images = model.preprocessing.normalised(_pictures(spec, model.preprocessing)).contiguous()
    graph = _traced(model, task, images[:2])
    facts = _facts(model, task) | task.finish_onnx(graph)
    onnx.helper.set_model_props(graph, {key: json.dumps(value) for key, value in facts.items()})
    onnx.checker.check_model(graph)
    content = graph.SerializeToString()

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    # Left to itself it pins a thread to each of the host's cores, which a cluster's job may not use.
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    with torch.no_grad():
        outputs = model.network(images)
    difference = task.onnx_difference(outputs, session.run(None, {"images": images.numpy()}), model.preprocessing)
    if not difference <= MOST_DIFFERENCE:
        raise TrainerError(
            f"the ONNX file of {model.backbone} does not give what PyTorch gives: they differ by {difference:.3g}. "
            "Train with another model.backbone"
        )

    path = spec.results / (spec.export.onnx_file or "export/model.onnx")
    with written_whole(path) as partial:
        partial.write_bytes(content)
    with written_whole(path.with_name("labels.txt")) as partial:
        partial.write_text("\n".join(model.classes) + "\n", "utf-8", "replace")
    print(f"ONNX Runtime agrees with PyTorch on {len(images)} images: the difference is {difference:.2g}")
    shapes = (
        f"{each.name} [{', '.join(map(str, each.shape))}]" for each in session.get_inputs() + session.get_outputs()
    )
    print(f"Wrote {path}: {next(shapes)} to {', '.join(shapes)}")


def _traced(model: Model, task: AnyTask, images: torch.Tensor) -> onnx.ModelProto:
    # Its remarks are on PyTorch's own insides.
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            model.network,
            (images,),
            input_names=["images"],
            output_names=task.output_names,
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            dynamo=True,
            verbose=False,
        )
    assert program is not None, "the dynamo exporter returns its program"
    graph: onnx.ModelProto = program.model_proto
    # These hold tracebacks, with the paths of this host.
    for node in graph.graph.node:
        del node.metadata_props[:]
    return graph


def _facts(model: Model, task: AnyTask) -> dict[str, object]:
    preprocessing = model.preprocessing
    width, height = preprocessing.input_size
    facts = {"task": task.name, "classes": model.classes, "size": preprocessing.size, "width": width, "height": height}
    facts |= {"exif_upright": True, "channels": "RGB", "resize": "bicubic", "keep_aspect": bool(preprocessing.canvas)}
    if preprocessing.canvas:
        facts |= {"corner": "top left", "padding": preprocessing.padding}
    return facts | {"divide_by": 255, "mean": preprocessing.mean, "std": preprocessing.std, "layout": "NCHW"}


def _pictures(spec: Spec, preprocessing: Preprocessing) -> torch.Tensor:
    """From the training data, since a detector finds nothing in noise."""
    width, height = preprocessing.input_size
    batch = torch.randint(256, (PICTURES_COMPARED, 3, height, width), generator=torch.Generator().manual_seed(0))
    samples = [sample for files in spec.dataset.train[:1] if files.index for sample in Index.read(files).samples]
    for row, sample in enumerate(samples[:: max(len(samples) // PICTURES_COMPARED, 1)][:PICTURES_COMPARED]):
        with suppress(*UNREADABLE):
            batch[row] = preprocessing.pixels(read_image(sample.path))
    return batch
