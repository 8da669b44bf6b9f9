"""What is known of the classes, and how a label outside them is judged."""

import json
from types import SimpleNamespace

import labelled
import pytest
import torch
from labelled import Boxes, CroppedMasks, Masks, Photos, Stream
from torch.utils.data import ConcatDataset, DataLoader, Subset

from autotune.core.answers import Setup
from autotune.core.assumed import Assumed
from autotune.core.job import Job, live_spec
from autotune.findings.circumstances import Circumstances
from autotune.findings.odd_samples import label_findings
from autotune.inside.builtin import user_code
from autotune.inside.builtin.fitting import classes
from autotune.inside.builtin.fitting.assumptions import assume
from autotune.inside.builtin.fitting.steps import FittedStep, Range
from autotune.inside.builtin.models import NamedModel, given_classes, load_model
from autotune.inside.builtin.targets import load_target
from autotune.inside.driver.driver import Driver
from autotune.wire.replies import MAX_ODD_LABELS, OddLabel

CLASSIFIER, SEGMENTER = "shufflenet_v2_x0_5", "lraspp_mobilenet_v3_large"
DETECTOR = "ssdlite320_mobilenet_v3_large"
MODELS = {Masks: SEGMENTER, CroppedMasks: SEGMENTER, Boxes: DETECTOR}
NAMES, DIGITS = list("abcdefghij"), [n % 10 for n in range(96)]
CLASS_LABEL = {"label": SimpleNamespace(names=NAMES)}


@pytest.fixture
def fit(monkeypatch):
    def fit(dataset, model=None, reads_all=True, **model_args):
        monkeypatch.setattr(classes, "_READING_S", 600 if reads_all else 0)
        monkeypatch.setitem(user_code.live_objects, "target", dataset)
        model = model or MODELS.get(type(dataset), CLASSIFIER)
        job = Job(target=live_spec("data"), model=model, model_args=model_args)
        named = NamedModel(job)
        assumed = assume(job, named, named.kind(), load_target(job), SimpleNamespace(progress=0))
        return job.with_options({"assumed": assumed.model_dump()})

    return fit


def findings_for(job, found, full=True):
    return label_findings(found, Circumstances(Setup(job, None)), full)


def reported(job, model=None):
    """Return each finding's row and severity, for the whole dataset as one batch."""
    step = FittedStep(model or torch.nn.Identity(), job.assumed, given_classes(job))
    loader = load_target(job).template
    (batch,) = DataLoader(loader.dataset, 10_000, collate_fn=loader.collate_fn)
    found = [OddLabel(*odd[:3], index=odd.row) for odd in step.odd_rows(batch)]
    return {finding.index: finding.severity for finding in findings_for(job, found)}


def every(step, label):
    return dict.fromkeys(range(0, 96, step), label)


CASES = [
    (Photos(odd={77: 255}, classes=NAMES), 10, "dataset", {77: "error"}),
    (Photos(odd={5: 10, 77: -1}, num_classes=10), 10, "dataset", {5: "error", 77: "error"}),
    (Photos(odd={77: 12}, targets=DIGITS), 10, "dataset", {77: "error"}),
    (Subset(Photos(odd={77: 12}, targets=DIGITS), range(7, 96)), 10, "dataset", {70: "error"}),
    (ConcatDataset([Photos(odd={4: 10}, classes=NAMES)]), 10, "dataset", {4: "error"}),
    (Photos(odd={77: 10}, features=CLASS_LABEL), 10, "dataset", {77: "error"}),
    (Masks(odd={77: 3}, classes=["background", "a", "b"]), 3, "dataset", {77: "error"}),
    (Boxes(odd={77: 3, 80: -1}, classes=["a", "b"]), 3, "dataset", {77: "error", 80: "error"}),
    (Photos(odd={77: 255}), 10, "guess", {77: "warning"}),
    (Photos(odd=every(16, 255)), 10, "guess", every(16, "warning")),
    (Photos(odd={77: -1}), 10, "guess", {77: "warning"}),
    (Photos(odd={77: 2**40}), 10, "guess", {77: "error"}),
    # Healthy.
    (Photos(), 10, "samples", {}),
    (Stream(), 10, "samples", {}),
    (Photos(odd={77: 700}), 701, "samples", {}),
    (Photos(odd={76: 254, 77: 255}), 256, "samples", {}),
    (Photos(odd={77: -100}), 10, "samples", {}),
    (Photos(odd=every(4, -1), classes=NAMES), 10, "dataset", {}),
    (Photos(classes=["coarse", "names"]), 10, "samples", {}),
    (Photos(classes=[n + 1 for n in range(9)]), 10, "dataset", {}),
    (Photos(labels=[label - 1 for label in DIGITS]), 10, "samples", {}),
    (Photos(classes=NAMES[:9], target_transform=abs), 10, "samples", {}),
    (Masks(), 3, "samples", {}),
    (Masks(dtype=torch.uint8), 3, "samples", {}),
    (Masks(void=-100, odd={77: 255}), 3, "samples", {}),
    (Masks(void=-1, odd={77: 255, 78: -100}), 3, "samples", {}),
    (Masks(void=65_535), 3, "samples", {}),
    (Masks(classes=["a", "b"]), 3, "dataset", {}),
    (Masks(num_classes=2), 3, "samples", {}),
    (CroppedMasks(), 3, "guess", {0: "info"}),
]


@pytest.mark.parametrize(("dataset", "classes", "source", "expected"), CASES)
def test_the_classes_and_the_rows_outside_them(fit, dataset, classes, source, expected):
    job = fit(dataset)

    assert (job.assumed.num_classes, job.assumed.classes_from) == (classes, source)
    assert reported(job) == expected


def test_given_classes_are_known(fit):
    job = fit(Photos(odd={3: 10, 40: -1, 77: 255}), num_classes=10)
    assert reported(job) == {3: "error", 40: "error", 77: "error"}


def test_a_label_is_not_rounded(fit):
    floats = {n: n % 10 + 0.0 for n in range(96)} | {7: 2.5, 9: float("nan")}
    assert reported(fit(Photos(odd=floats), num_classes=10)) == {7: "error", 9: "error"}


def test_a_count_from_a_few_samples_blames_no_higher_label(fit):
    job = fit(Photos(300, {n: n for n in range(300)}), reads_all=False)

    assert job.assumed.classes_from == "guess"
    assert set(reported(job).values()) == {"info"}


def test_a_column_of_labels_shows_a_marker_that_was_not_read(fit):
    labels = DIGITS[:-20] + [-1] * 20
    job = fit(Subset(Photos(odd=dict(enumerate(labels)), targets=labels), range(70)))
    assert job.assumed.ignore_label == -1


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64, torch.bfloat16])
def test_the_step_replaces_just_what_is_reported(dtype):
    allowed, labels = Range("label", 4, (-100,)), torch.tensor([0, 3, 4, -1, -100], dtype=dtype)

    assert [odd.row for odd in allowed.odd_rows(labels)] == [2, 3]
    assert allowed.fitted(labels).tolist() == [0, 3, 3, 0, -100]
    assert [odd.row for odd in Range("label", 1000).odd_rows(labels)] == [3, 4]


def test_a_flood_of_rows_ends_in_a_count():
    job = Job(target="a:b", model=CLASSIFIER, assumed=Assumed(num_classes=10).model_dump())
    found = [OddLabel("label", 10, 10, index=n) for n in range(MAX_ODD_LABELS + 20)]

    listed, (summary,) = findings_for(job, found), findings_for(job, found, full=False)

    assert len(listed) == MAX_ODD_LABELS and "20 more" in listed[-1].finding().message
    assert summary.what.startswith("Sample 0 ") and ": 1, 2, 3" in summary.what


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dataset", "head", "model_args", "expected"),
    [
        (labelled.sentences(5, input_ids=[1, 99]), "SequenceClassification", {}, {5: "error"}),
        (labelled.sentences(5, label=-1), "SequenceClassification", {}, {5: "error"}),
        (labelled.sentences(5, label=3), "MaskedLM", {"num_labels": 3}, {5: "error"}),
        (
            [{"input_ids": [1, 2], "labels": [-100, n]} for n in (98, 99)],
            "MaskedLM",
            {},
            {1: "error"},
        ),
        (labelled.sentences(5, input_ids=[0, 98], label=3), "SequenceClassification", {}, {}),
    ],
)
def test_tokens_and_their_labels(fit, tmp_path, dataset, head, model_args, expected):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 99}
    kind = {"model_type": "bert", "architectures": [f"BertFor{head}"]}
    (tmp_path / "config.json").write_text(json.dumps(sizes | kind))
    job = fit(dataset, f"hf:{tmp_path}", **model_args)
    model = load_model(job)

    assert reported(job, model) == expected
    batch = load_target(job).template.collate_fn(dataset)
    assert FittedStep(model, job.assumed, given_classes(job))(model, batch).isfinite()


class OnDevice(torch.Tensor):
    is_cpu = False


@pytest.mark.parametrize(
    ("kind", "is_timed", "is_read"),
    [(OnDevice, True, False), (OnDevice, False, True), (torch.Tensor, True, True)],
)
def test_labels_on_the_device_are_not_waited_for_while_a_trial_is_timed(kind, is_timed, is_read):
    batch, read = (torch.ones(2, 3), torch.tensor([0, 1]).as_subclass(kind)), []
    driver = SimpleNamespace(
        loader=SimpleNamespace(next=lambda: (batch, 2)),
        _may_end_unevenly=False,
        labels=SimpleNamespace(is_on=True, inspect=lambda *item: read.append(item)),
    )

    assert Driver.next(driver, is_timed)[0] is batch
    assert bool(read) == is_read
