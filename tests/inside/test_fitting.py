"""A named model is fitted to the data, and the printed code loads what the trials did."""

import json
from types import SimpleNamespace

import pytest
import torch

from autotune.core.job import Job
from autotune.inside.builtin.fitting.assumptions import assume
from autotune.inside.builtin.loop import StepRunner
from autotune.inside.builtin.models import NamedModel, load_model
from autotune.inside.builtin.snippet import Snippet
from autotune.inside.builtin.targets import load_target
from autotune.inside.driver.device import open_device
from autotune.report.advice import assumptions

CLASSIFIER, SEGMENTER = "shufflenet_v2_x0_5", "lraspp_mobilenet_v3_large"
DETECTOR = "ssdlite320_mobilenet_v3_large"
BINARY = "binary-cross-entropy"


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # other tests run beside this one
    yield
    torch.set_num_threads(threads)


def fitted(target, model, **options):
    job = Job(target=f"everyday:{target}", model=model, **options)
    named, heartbeat = NamedModel(job), SimpleNamespace(progress=0)
    assumed = assume(job, named, named.kind(), load_target(job), heartbeat)
    return Job(**job.with_options({"assumed": assumed.model_dump()}).stored())


def loss_on_the_snippets_batch(job):
    loader = SimpleNamespace(collates=True, can_replay=True)
    names = {"config": SimpleNamespace(dataloader={"batch_size": 2})}
    exec("\n".join(Snippet(job, load_target(job), loader).lines()), names)
    return StepRunner(job, load_model(job), open_device("cpu")).step(next(iter(names["loader"])), 1)


@pytest.mark.parametrize(
    ("target", "model", "expected"),
    [
        ("many_classes", CLASSIFIER, {"num_classes": 4601}),
        ("ListsItsLabels", CLASSIFIER, {"num_classes": 701}),
        ("gray", CLASSIFIER, {"channels": 1}),
        ("gray", "timm:test_vit", {"channels": 1, "image_size": 32}),
        ("bytes_last", CLASSIFIER, {"image_type": "uint8", "image_layout": "channels-last"}),
        ("doubles_without_channels", CLASSIFIER, {"channels": 1, "ignore_label": -1}),
        ("multi_label", CLASSIFIER, {"num_classes": 5, "loss": BINARY}),
        ("ages", CLASSIFIER, {"num_classes": 1, "loss": "mse"}),
        ("dicts", CLASSIFIER, {"image_key": "img", "target_key": "label", "num_classes": 3}),
        ("Pictures", CLASSIFIER, {"transform": "crop", "transform_size": 224, "collate": None}),
        ("picture_dicts", CLASSIFIER, {"transform": "crop", "collate": "images"}),
        ("Arrays", CLASSIFIER, {"transform": "crop", "collate": "arrays", "num_classes": 4}),
        ("NeedsAugmentations", CLASSIFIER, {"transform": "crop", "collate": "arrays"}),
        ("PicturesByKeyword", CLASSIFIER, {"transform": "crop", "collate": None}),
        ("decoded_tensors", CLASSIFIER, {"transform": "crop", "collate": "arrays"}),
        ("array_masks", SEGMENTER, {"transform": "resize", "num_classes": 3}),
        ("void_masks", SEGMENTER, {"ignore_label": 255, "num_classes": 5}),
        ("float_masks", SEGMENTER, {"image_key": "image", "num_classes": 1, "loss": BINARY}),
        ("picture_masks", SEGMENTER, {"transform": "resize", "num_classes": 3}),
        ("boxes", DETECTOR, {"collate": "detections", "num_classes": 6, "channels": 1}),
    ],
)
def test_vision_data(target, model, expected):
    job = fitted(target, model)

    assert {key: getattr(job.assumed, key) for key in expected} == expected
    assert loss_on_the_snippets_batch(job).isfinite()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "head", "expected"),
    [
        ("sentences", "ForMaskedLM", {"architecture": "AutoModelForSequenceClassification"}),
        ("sentences", "ForSequenceClassification", {"architecture": None, "num_classes": 3}),
        ("tagged", "ForTokenClassification", {"num_classes": 7}),
        ("text", "ForMaskedLM", {"labels_are_inputs": True}),
    ],
)
def test_text_is_padded_as_its_usual_collator_does(tmp_path, target, head, expected):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 99}
    kind = {"model_type": "bert", "architectures": [f"Bert{head}"], "pad_token_id": 3}
    (tmp_path / "config.json").write_text(json.dumps(sizes | kind))

    job = fitted(target, f"hf:{tmp_path}")

    assert {key: getattr(job.assumed, key) for key in expected} == expected
    assert (job.assumed.collate, job.assumed.pad_token_id) == ("tokens", 3)
    assert loss_on_the_snippets_batch(job).isfinite()


def test_data_that_already_fits_gets_one_line():
    assert assumptions(fitted("plain", CLASSIFIER)) == ["4 classes, by the labels of all samples"]


def test_what_the_user_gives_is_not_assumed():
    job = fitted(
        "Pictures", CLASSIFIER, transform="everyday:augment", model_args={"num_classes": 9}
    )

    assert assumptions(job) == []
    assert load_model(job).fc.out_features == 9
    assert loss_on_the_snippets_batch(job).isfinite()


def test_assumptions_last_until_the_data_or_the_model_changes():
    job = Job(target="a:b", model="resnet18", assumed={"num_classes": 4})
    assert job.with_options({"epochs": 3, "target": None, "model": "resnet18"}).assumed
    assert job.with_options({"args": {"root": "elsewhere"}}).assumed is None
    assert job.with_options({"model": "resnet50"}).assumed is None


@pytest.mark.parametrize(
    ("target", "transform"),
    [("Arrays", "crop_by_keyword"), ("arrays", "crop_by_keyword"), ("picture_dicts", "augment")],
)
def test_a_given_transform_reaches_the_images_whether_or_not_the_dataset_takes_one(
    target, transform
):
    job = fitted(target, CLASSIFIER, transform=f"everyday:{transform}")

    assert (job.assumed.transform, job.assumed.collate) == (None, None)
    assert loss_on_the_snippets_batch(job).isfinite()
