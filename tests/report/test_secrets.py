"""Secrets are masked in what people read, and the config stays runnable."""

import pytest
from running import dltune

import autotune
from autotune.core.record import Record
from autotune.report.config_text import config_text
from autotune.report.html import html
from autotune.report.markdown import markdown
from autotune.report.secrets import mask, masked, warning_of_secrets

DATA = """
class Rows(list):
    def __init__(self, token, fails=False):
        super().__init__(range(64))
        assert not fails, f"{token} was refused"
"""


@pytest.mark.parametrize(
    "text",
    [
        "env HF_TOKEN=FAKE1 python train.py",
        "train.py --api-key FAKE1 --lr 1",
        "train.py +logger.wandb_key=FAKE1",
        "404 for https://me:FAKE1@example.invalid/x",
        "https://example.invalid/x?a=1&X-Amz-Signature=FAKE1&b=2",
        "{'password': 'FAKE1'}",
        "Rows(token='FAKE1')",
        "Authorization: Bearer FAKE1FAKE1",
        "refused hf_FAKE1aaaaaaaaaaaaaaaaaaaaaaaaa",
    ],
)
def test_a_secret_is_masked(text):
    assert "FAKE1" not in mask(text) and "***" in mask(text)


@pytest.mark.parametrize(
    "text",
    [
        "--tokenizer gpt2 --max-tokens 4096 --pad-token [PAD] --key image --use-auth-token --fp16",
        "pad_token_id=50256 use_auth_token=true bypass=all sort_key=length",
        "https://example.invalid:8080/a@b git@example.invalid:x/y",
    ],
)
def test_what_only_looks_alike_stays(text):
    assert mask(text) == text


def test_a_secret_is_masked_wherever_it_has_spread():
    job = {"command": ["python", "train.py", "--password", "FAKE two words"]}
    finding = {"code": "hang", "message": "FAKE two words is wrong", "remedy": "-"}
    record = Record(status="ok", job=job, findings=[finding], train_command=job["command"])

    for text in (markdown(record), html(record), masked(record).to_json()):
        assert "FAKE" not in text and "two words" not in text
    assert "FAKE two words" in config_text(record)
    assert warning_of_secrets(record, ()).findings[-1].code == "secret"


def test_a_value_from_the_environment_is_never_written(tmp_path):
    (tmp_path / "data.py").write_text(DATA)
    job = "job: {target: 'data:Rows', args: {token: !env HUB}, num_workers: 0, epochs: 2}"
    (tmp_path / "dltune.yaml").write_text(job)
    env = {"HUB": "FAKE1", "GITHUB_STEP_SUMMARY": "summary.md"}

    tuned = dltune(tmp_path, "profile", "--config", "dltune.yaml", "--json", env=env)
    failed = dltune(tmp_path, "check", "--json", "--arg", "fails=true", env=env)
    unset = dltune(tmp_path, "check")

    assert (tuned.status, tuned.findings("secret")) == (0, []), tuned
    assert "*** was refused" in failed.stderr
    texts = [path.read_text() for path in tmp_path.glob("*.*")]
    assert "FAKE1" not in "".join(
        [*texts, tuned.stdout, tuned.stderr, failed.stdout, failed.stderr]
    )
    assert unset.status == 2 and "HUB is not set" in unset.stderr


def test_a_variable_stays_one_word_of_a_command_and_is_written_back(tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "a 'b'; c")
    path = tmp_path / "job.yaml"
    path.write_text("job:\n  command: !env python train.py --key=${KEY}")

    job = autotune.load(path).job
    path.write_text(config_text(Record(status="ok", job=job), job._templates))

    assert (
        job.command == autotune.load(path).job.command == ["python", "train.py", "--key=a 'b'; c"]
    )
    assert "${KEY}" in path.read_text()
