"""The trainers' rules on pixels, splits, sampling, scores and checkpoints. It runs in the trainers' own environment."""

import json
from collections import Counter
from dataclasses import replace

import numpy
import pytest
import timm
import torch
from PIL import Image

from errors import TrainerError
from taod_trainer import splits
from taod_trainer.evaluate import evaluate
from taod_trainer.export import export
from taod_trainer.images import Preprocessing, read_image, read_mask
from taod_trainer.index import DIFFICULT, IGNORED, REGION, Box, MaskValues, Sample
from taod_trainer.inference import inference
from taod_trainer.loading import Checked
from taod_trainer.model import Model
from taod_trainer.plan import Plan
from taod_trainer.ranks import Ranks
from taod_trainer.spec import DatasetFiles, DatasetSpec, TrainSpec, load_spec
from taod_trainer.tasks import TASKS
from taod_trainer.tasks.box_scores import Compared
from taod_trainer.tasks.classification import Answer, Verdict
from taod_trainer.train import train

ALONE = Ranks(0, 1, torch.device("cpu"), 1)
CLASSIFY, DETECT, SEGMENT = TASKS.values()


def dataset(folder, splits, classes=("dark", "light"), first=0):
    """An image for each of `splits`, where "held" is held out. The same `first` gives the same files."""
    folder.mkdir()
    rows = [{"type": "image_classification", "classes": classes}]
    for number, split in enumerate(splits, start=first):
        noise = numpy.random.default_rng(number).integers(60, size=(32, 32, 3), dtype=numpy.uint8)
        Image.fromarray(noise + numpy.uint8(180 * (classes[number % 2] == "light"))).save(folder / f"{number}.png")
        row = {"image": f"{number}.png", "width": 32, "height": 32, "class": number % 2}
        rows.append(row | {"split": split.replace("held", "val"), "held_out": split == "held"})
    (folder / "index").write_text("\n".join(map(json.dumps, rows)))
    return DatasetFiles(str(folder), str(folder / "index"))


def run(action, results, files, task=CLASSIFY, **sections):
    data = {"train": [vars(files)], "inference": vars(files), "image_size": 32}
    spec = {"results_dir": str(results), "dataset": data, "model": {"backbone": "resnet10t", "pretrained": False}}
    results.mkdir(exist_ok=True)
    (results / "spec").write_text(json.dumps(spec | sections, default=str))
    action(task, load_spec(results / "spec"), ALONE)


def numbers(checked):
    return [int(each.sample.path.stem) for each in checked]


FIFTH_HELD = ["train"] * 8 + ["held"] * 2


def test_nothing_is_validated_on_what_it_is_trained_on(tmp_path):
    own, copy = dataset(tmp_path / "own", FIFTH_HELD), dataset(tmp_path / "copy", FIFTH_HELD)
    for evaluation in (DatasetFiles(), own, copy):
        data = splits.for_training(DatasetSpec(train=[own], eval=evaluation), CLASSIFY, ALONE)
        assert (numbers(data.training), numbers(data.validation)) == ([*range(8)], [8, 9])
    trained_on = frozenset(each.fingerprint for each in data.training)
    for evaluation in (DatasetFiles(), own, copy):
        spec = DatasetSpec(train=[own], eval=evaluation)
        scored = splits.for_evaluation(spec, "auto", CLASSIFY, data.classes, trained_on, ALONE)
        assert [sample.name for sample in scored.samples] == ["8.png", "9.png"]


def test_beside_another_dataset_nothing_is_held_out_and_classes_join_by_name(tmp_path):
    own = dataset(tmp_path / "own", [*FIFTH_HELD, "test"])
    other = dataset(tmp_path / "other", ["train", "held"], classes=("light", "dark"), first=20)
    data = splits.for_training(DatasetSpec(train=[own], eval=other), CLASSIFY, ALONE)
    assert (numbers(data.training), numbers(data.validation)) == ([*range(10)], [20, 21])
    assert [each.sample.label for each in data.validation] == [1, 0]

    strange = dataset(tmp_path / "strange", ["val", "val"], classes=("dark", "grey"), first=30)
    with pytest.raises(TrainerError, match="'grey' .* is not one of the model's classes"):
        splits.for_training(DatasetSpec(train=[own], eval=strange), CLASSIFY, ALONE)


def test_a_cut_image_is_left_out_and_past_a_twentieth_refused(tmp_path):
    files = dataset(tmp_path / "set", FIFTH_HELD * 3)
    (tmp_path / "set/3.png").write_bytes((tmp_path / "set/3.png").read_bytes()[:900])
    run(train, tmp_path / "out", files, train={"num_epochs": 1})
    assert [row["image"] for row in json.loads((tmp_path / "out/train/unreadable.json").read_text())] == ["3.png"]
    (tmp_path / "set/4.png").unlink()
    with pytest.raises(TrainerError, match="2 of 30 cannot be read.* 3.png, 4.png"):
        run(train, tmp_path / "out", files)


def test_an_image_that_goes_bad_during_a_training_does_not_end_it(tmp_path, monkeypatch, capsys):
    files, check = dataset(tmp_path / "set", FIFTH_HELD), splits.check

    def check_and_spoil(*arguments):
        checked = check(*arguments)
        for name in ("0.png", "9.png"):
            (tmp_path / "set" / name).write_text("spoilt")
        return checked

    monkeypatch.setattr(splits, "check", check_and_spoil)
    run(train, tmp_path / "out", files, train={"num_epochs": 2})
    log = capsys.readouterr().out
    assert "0.png" in log and "9.png" in log and "epoch 2/2 train_loss" in log


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_mask_is_turned_with_its_picture(tmp_path, orientation):
    stored, exif = numpy.arange(6, dtype=numpy.uint8).reshape(2, 3), Image.Exif()
    exif[0x112] = orientation
    Image.fromarray(stored).save(tmp_path / "image.png", exif=exif)
    Image.fromarray(stored).save(tmp_path / "mask.png")
    image, values = read_image(tmp_path / "image.png"), MaskValues("index", {raw: raw for raw in range(6)})
    sample = Sample(tmp_path, "image.png", *image.size, mask="mask.png", mask_values=values)
    mask = read_mask(replace(sample, label_orientation=orientation), image.size)
    assert mask.tolist() == numpy.asarray(image)[..., 0].tolist()


@pytest.mark.parametrize(
    ("pixels", "values", "expected"),
    [
        (numpy.uint8([[0, 7, 255]]), MaskValues("index", {0: 0, 7: 1}), [0, 1, IGNORED]),
        (numpy.uint16([[0, 300, 2]]), MaskValues("index", {0: 0, 2: 1, 300: 2}), [0, 2, 1]),
        (numpy.bool_([[0, 1, 1]]), MaskValues("index", {0: 0, 1: 1}), [0, 1, 1]),
        (numpy.uint8([[3, 127, 250]]), MaskValues("threshold", {0: 0, 1: 1}), [0, 0, 1]),
        (numpy.uint8([[[1, 0, 0], [0, 0, 1], [0, 1, 0]]]), MaskValues("rgb", {1: 0, 65536: 1}), [1, 0, IGNORED]),
    ],
)
def test_a_masks_values_become_classes(tmp_path, pixels, values, expected):
    Image.fromarray(pixels).save(tmp_path / "mask.png")
    assert read_mask(Sample(tmp_path, "", 3, 1, mask="mask.png", mask_values=values), (3, 1)).tolist() == [expected]


def test_polygons_and_runs_are_painted_in_order(tmp_path):
    shapes = [
        {"class": 1, "polygons": [[0, 0, 3, 0, 3, 2, 0, 2]]},
        {"class": 2, "rle": {"size": [2, 4], "counts": [1, 2, 5]}},
        {"class": IGNORED, "rle": {"size": [2, 4], "counts": "71"}},
    ]
    assert read_mask(Sample(tmp_path, "", 4, 2, shapes=shapes), (4, 2)).tolist() == [[1, 2, 1, 0], [2, 1, 1, IGNORED]]


def test_sixteen_bits_are_not_clipped_white(tmp_path):
    Image.fromarray(numpy.uint16([[0, 32767, 65535]])).save(tmp_path / "deep.png")
    assert numpy.asarray(read_image(tmp_path / "deep.png"))[0, :, 0].tolist() == [0, 127, 255]


@pytest.mark.parametrize("seed", range(20))
def test_boxes_and_masks_move_with_the_pixels(tmp_path, seed):
    pixels = numpy.zeros((90, 160), numpy.uint8)
    pixels[20:60, 50:90] = 255
    Image.fromarray(pixels).save(tmp_path / "square.png")
    labels = {
        "boxes": [Box(0, 50, 20, 90, 60)],
        "mask": "square.png",
        "mask_values": MaskValues("index", {0: 0, 255: 1}),
    }
    sample, preprocessing = (
        Sample(tmp_path, "square.png", 160, 90, **labels),
        Preprocessing(128, [0] * 3, [1] * 3, (128, 96)),
    )
    torch.manual_seed(seed)
    image, boxes = DETECT.augmented(sample, preprocessing, (128, 64), "both")
    rows, columns = (image[0] > 110).numpy().nonzero()
    assert boxes[0, 1:5] == pytest.approx([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=1.1)
    image, mask = SEGMENT.augmented(sample, preprocessing, (128, 64), "both")
    assert ((image[0] > 110).numpy() != (mask == 1)).mean() < 0.02


def test_rare_classes_are_drawn_more_often_and_ranks_share_the_same_batches(tmp_path):
    training = [Checked(Sample(tmp_path, "", 64, 64), 0, frozenset([int(place >= 250)])) for place in range(260)]
    preprocessing, pair = Preprocessing(64, [], []), [replace(ALONE, rank=rank, size=2) for rank in (0, 1)]
    model = Model(torch.nn.Identity(), "", [], preprocessing)
    plan = Plan.of(TrainSpec(batch_size=20), CLASSIFY.effort, training, model, ALONE)
    drawn = Counter(place for batch in plan.batches(1, ALONE) for place, _ in batch)
    assert {drawn[place] for place in range(250)} == {0, 1} and {drawn[place] for place in range(250, 260)} <= {4, 5}
    shared = zip(*(plan.batches(1, ranks) for ranks in pair), strict=True)
    assert [sorted(one + other) for one, other in shared] == list(map(sorted, plan.batches(1, ALONE)))


@pytest.mark.parametrize(
    ("count", "side", "backbone", "epochs"),
    [(290, 400, "convnext_tiny", 12), (290, 128, "convnext_atto", 15), (4000, 400, "convnext_atto", 6)],
)
def test_the_backbone_and_the_epochs_follow_the_data(tmp_path, count, side, backbone, epochs):
    samples = [Sample(tmp_path, "", side, side)] * count
    name = CLASSIFY.default_backbone(samples)
    model = Model(CLASSIFY.build(name, 2, 224, download=False), name, [], Preprocessing(224, [], []))
    plan = Plan.of(TrainSpec(), CLASSIFY.effort, [Checked(each, 0, frozenset()) for each in samples], model, ALONE)
    assert (name.partition(".")[0], plan.epochs) == (backbone, epochs)


def test_answering_the_largest_class_is_called_guessing():
    true = [0] * 71 + [1] * 20 + [2] * 9
    always = CLASSIFY.measure([Verdict(label, Answer(0, 1), 1) for label in true], ["a", "b", "c"])
    assert always.overall["accuracy"] == 0.71 and always.is_like_guessing
    assert not CLASSIFY.measure(
        [Verdict(label, Answer(label, 1), 0) for label in true], ["a", "b", "c"]
    ).is_like_guessing
    truth = numpy.int16([[0] * 9 + [1]])
    for mask, is_guess in ((truth * 0, True), (truth, False)):
        assert SEGMENT.measure([SEGMENT.judge(mask, None, truth, 2)], ["back", "fore"]).is_like_guessing == is_guess


@pytest.mark.parametrize("also_found", [[], [[0, 20, 20, 30, 30, 0.9], [0, 52, 52, 60, 60, 0.9]]])
def test_difficult_boxes_and_regions_neither_reward_nor_punish(also_found):
    true = [Box(0, 0, 0, 10, 10), Box(0, 20, 20, 30, 30, DIFFICULT), Box(IGNORED, 50, 50, 90, 90, REGION)]
    scores = DETECT.measure([Compared(numpy.array([*also_found, [0, 0, 0, 10, 10, 0.8]]), true)], ["a"])
    assert scores.overall == pytest.approx({"map50": 1, "map": 1}) and scores.confusion.tolist() == [[1, 0], [0, 0]]


def test_a_training_that_stops_gaining_ends_early_unless_its_length_was_given(tmp_path, capsys):
    files = dataset(tmp_path / "set", FIFTH_HELD)
    run(train, tmp_path / "free", files, train={"lr": 0, "patience": 2})
    assert "Stopping early" in capsys.readouterr().out
    run(train, tmp_path / "given", files, train={"lr": 0, "num_epochs": 12, "keep_checkpoints": 12})
    assert len(list((tmp_path / "given/train").iterdir())) == 12


def test_a_training_starts_from_another_with_other_classes_or_another_task(tmp_path):
    run(train, tmp_path / "first", dataset(tmp_path / "set", FIFTH_HELD), train={"num_epochs": 1})
    first = tmp_path / "first/train/model_epoch_001.pth"
    files = dataset(tmp_path / "other", FIFTH_HELD, classes=("a", "b", "c"))
    for name, task in (("classes", CLASSIFY), ("boxes", DETECT)):
        index = tmp_path / "other/index"
        index.write_text(index.read_text().replace("image_classification", task.dataset_type))
        run(train, tmp_path / name, files, task, model={"pretrained_path": first}, train={"num_epochs": 1, "lr": 0})
        before, after = (torch.load(path)["state_dict"] for path in (first, tmp_path / name / "train" / first.name))
        (key,) = [key for key in after if key.endswith("layer4.0.conv2.weight")]
        assert torch.equal(before["layer4.0.conv2.weight"], after[key])


def test_a_checkpoint_of_the_first_release_resumes_evaluates_exports_and_infers(tmp_path, capsys):
    network = timm.create_model("resnet10t", num_classes=2)
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    network(torch.rand(2, 3, 32, 32)).sum().backward()
    optimizer.step()
    content = {"state_dict": network.state_dict(), "backbone": "resnet10t", "classes": ["dark", "light"], "epoch": 1}
    content |= {"preprocessing": {"size": 32, "mean": [0.5] * 3, "std": [0.2] * 3}, "optimizer": optimizer.state_dict()}
    old, files = tmp_path / "out/train/model_epoch_001.pth", dataset(tmp_path / "set", FIFTH_HELD)
    old.parent.mkdir(parents=True)
    torch.save(content, old)

    for action in (evaluate, export, inference):
        run(action, tmp_path / "out", files, **{action.__name__: {"checkpoint": old}})
    for epochs in (2, 4):
        newest = max(old.parent.iterdir())
        run(train, tmp_path / "out", files, train={"num_epochs": epochs, "resume_checkpoint": newest})
    assert "after epoch 1\n" in (log := capsys.readouterr().out) and "ONNX Runtime agrees" in log
    assert torch.load(old.with_name("model_epoch_004.pth"))["optimizer"]["state"][0]["step"] == 4
    assert old.exists()


def test_names_stay_text_in_a_spreadsheet(tmp_path):
    kept = [("=cmd().png", Answer(0, 1)), ("a.png", Answer(1, 1))]
    lines = CLASSIFY.write_results(tmp_path, kept, ["@x", "-1"]).read_text().splitlines()
    assert lines[1:] == ["./=cmd().png,'@x,1.0000", "a.png,-1,1.0000"]
