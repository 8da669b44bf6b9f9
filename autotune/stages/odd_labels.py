"""The odd labels that all of a command's trials have met."""

from typing import Any

from autotune.core.answers import Answer
from autotune.wire.replies import OddLabel
from autotune.wire.settings import Settings


def odd_labels_in(answer: Answer[Any]) -> list[OddLabel]:
    replied = [odd for reply in answer.replies for odd in reply.odd_labels]
    return replied or [note.odd_label for note in answer.bad_samples if note.odd_label]


class OddLabels:
    def __init__(self) -> None:
        self.by_trial: list[tuple[Settings, list[OddLabel]]] = []
        self.uncollated: list[int] = []  # samples whose batch failed, and so was not looked at

    def add(self, settings: Settings, answer: Answer[Any]) -> None:
        self.uncollated += [i for note in answer.bad_samples if note.in_collate for i in note.batch]
        if found := odd_labels_in(answer):
            self.by_trial.append((settings, found))
