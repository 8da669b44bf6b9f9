"""A secret is written nowhere, and the config stays runnable. Every secret here is made up."""

import io
import json
import os
import pickle
import re
import subprocess
import sys
import traceback
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console
from running import dltune, in_process

import autotune
from autotune.core.config import read_config
from autotune.core.finding import Cause
from autotune.core.job import Job
from autotune.core.record import load_record
from autotune.core.secrets.records import masked, stored
from autotune.core.yaml_text import Document
from autotune.report.documents import html, markdown
from autotune.report.exports import export
from autotune.report.next_steps import next_steps
from autotune.report.outputs import config_text, remember_variables, secret_findings
from autotune.report.progress import ProgressDisplay
from autotune.report.summary import print_news
from autotune.stages.search.journal import new_study, resumed_study
from autotune.tune.study import Trial
from autotune.wire.frames import describe
from autotune.wire.settings import Settings

FAKE = "Fake00notreal"
LOADER = {"num_workers": 0}
posix_shell = pytest.mark.skipif(sys.platform == "win32", reason="it needs sh")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "dltune.yaml"


def tuned(job, **parts):
    return autotune.Record(status="ok", job=job, dataloader=LOADER, **parts)


def all_that_shows(record):
    safe = masked(record)
    shown = [str(safe), repr(safe), str(safe.model_dump()), str(pickle.dumps(safe))]
    rendered = [markdown(record), html(record), *record._repr_mimebundle_().values()]
    return "\n".join([*shown, *rendered, record.to_json(), config_text(record)])


def test_a_secret_is_masked_wherever_it_has_spread():
    command = ["python", "train.py", "--password", "Fake two words"]
    stack = f'connect(api_key="{FAKE}")'
    record = tuned(
        Job(command=command),
        train_command=command,
        findings=[
            Cause("hang", f"{FAKE} and Fake two words are wrong", "-", stack=stack).finding()
        ],
        hotspots=[{"label": f"get({FAKE!r})", "share": 1}],
        changes=[{"setting": "num_workers", "words": f"Rows({FAKE!r}, workers=2)"}],
        notes=[FAKE],
        env={"WANDB_API_KEY": "Fake1"},
        trials=[{"stage": "a", "dataloader": {}, "outcome": "ok", "env": {"HF_TOKEN": "Fake2"}}],
    )

    assert "Fake" not in all_that_shows(record) and "two words" not in all_that_shows(record)


def test_a_password_in_the_source_spreads_and_a_word_of_a_sentence_does_not():
    stack = 'login(password="fakefake")\nsplit(token="sample")'
    record = tuned(
        Job(), findings=[Cause("hang", "fakefake at sample 3", "-", stack=stack).finding()]
    )
    assert masked(record).findings[0].message == "*** at sample 3"


def test_a_weak_password_leaves_the_words_that_programs_compare(tmp_path, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "secret")
    record = tuned(Job(), findings=[Cause("secret", "secret was refused", "-").finding()])
    (tmp_path / "record.json").write_text(record.to_json())

    (finding,) = load_record(tmp_path / "record.json").findings

    assert (finding.code, finding.message) == ("secret", "*** was refused")


def test_what_came_from_the_environment_is_secret_whatever_its_name(path, monkeypatch):
    monkeypatch.setenv("WHERE", "fake.example.invalid")
    path.write_text(
        "job: {command: [a, !env WHERE], allow_network: !env WHERE, loader: !env '${WHERE}:3'}"
    )
    record = tuned(autotune.load(path).job, notes=["fake.example.invalid said no"])
    path.with_suffix(".json").write_text(record.to_json())

    assert "fake.example" not in all_that_shows(record)
    assert load_record(path.with_suffix(".json")).notes == ["*** said no"]


def test_a_short_value_is_masked_and_restored_only_at_its_own_key(path, monkeypatch):
    monkeypatch.setenv("FOLD", "1")
    monkeypatch.setenv("SPLIT", "train2017")
    path.write_text(
        "job: {target: 'a:b', epochs: !env FOLD, args: {fold: !env FOLD, split: !env SPLIT,\n"
        "  root: /data/1/train2017, level: '1', other: !env FOLD}}"
    )
    job = autotune.load(path).job.with_options({"args": {"other": "2"}, "budget": "1m"})
    record = tuned(job, notes=["1 of 1"])

    text, safe = config_text(record), masked(record)

    for line in ("epochs: !env FOLD", "fold: !env FOLD", "root: /data/1/train2017", 'other: "2"'):
        assert f" {line}\n" in text
    assert (safe.job.args["fold"], safe.job.args["level"], safe.notes) == ("***", "1", ["1 of 1"])


def test_a_variable_returns_only_to_its_own_place_in_a_command_and_in_code(path, monkeypatch):
    monkeypatch.setenv("FOLD", "1")
    path.write_text("job:\n  command: !env a ${FOLD} 1 -j 2 --tag 1 --tag ${FOLD}")
    job = autotune.load(path).job
    edited = ["a", "1", "1", "--workers", "1", "--pin", "--tag", "1", "--tag", "1"]
    other = job.with_options({"command": "a 1 1 -j 2 --tag 1 --seed 1"})

    printed = masked(masked(tuned(job, train_command=edited))).train_command

    assert " ".join(printed) == "a ${FOLD} 1 --workers 1 --pin --tag 1 --tag ${FOLD}"
    assert " ".join(masked(tuned(job)).job.command) == "a *** 1 -j 2 --tag 1 --tag ***"
    assert stored(tuned(other)).job["command"] == ["a", "${FOLD}", *other.command[2:]]

    path.write_text("job: {target: 'a:b', args: {fold: !env FOLD, other: {fold: '1'}}}")
    record = tuned(autotune.load(path).job, snippet=["b(fold='1', other={'fold': '1'})"])
    code = masked(record).snippet[-1]
    assert code.startswith("b(fold=os.environ['FOLD'], ") and code.count("FOLD") == 1


def test_a_short_value_in_a_command_is_masked_only_after_its_flag(path, monkeypatch):
    monkeypatch.setenv("N", "1")
    path.write_text("job:\n  command: !env a --fold ${N} --seed 1 part=${N} lr=1")
    shown = masked(tuned(autotune.load(path).job)).job.command
    assert shown == ["a", "--fold", "***", "--seed", "1", "part=***", "lr=1"]


@pytest.mark.parametrize(
    ("options", "held", "line", "to_export"),
    [
        ({"args": {"token": FAKE}}, {"HF_TOKEN": FAKE}, "token: !env HF_TOKEN", {}),
        ({"args": {"token": FAKE}}, {"BLAND": FAKE}, "token: !env BLAND", {}),
        ({"args": {"bland": FAKE}}, {"HF_TOKEN": FAKE}, "bland: !env HF_TOKEN", {}),
        ({"args": {"token": FAKE}}, {}, "token: !env DLTUNE_TOKEN", {"DLTUNE_TOKEN": FAKE}),
        (
            {"args": {"password": "fakeuser"}},
            {"LOGNAME": "fakeuser", "DLTUNE_PASSWORD": "another one"},
            "password: !env DLTUNE_PASSWORD_2",
            {"DLTUNE_PASSWORD_2": "fakeuser"},
        ),
        (
            {"model": "m", "args": {"token": FAKE}, "model_args": {"hub": {"token": "Fake2"}}},
            {},
            "token: !env DLTUNE_TOKEN_2",
            {"DLTUNE_TOKEN": FAKE, "DLTUNE_TOKEN_2": "Fake2"},
        ),
        (
            {"args": {"url": f"db://me:{FAKE}@host/${{x}}"}},
            {},
            'url: !env "db://me:${DLTUNE_PASSWORD}@host/${$}{x}"',
            {"DLTUNE_PASSWORD": FAKE},
        ),
        (
            {"args": {"url": f"db://me:{FAKE}@host"}},
            {"DATABASE_URL": f"db://me:{FAKE}@host"},
            "url: !env DATABASE_URL",
            {},
        ),
        (
            {"target": None, "command": ["env", "MY_TOKEN=Fake", "a", "--api-key", "Fake 'b'"]},
            {},
            '[env, !env "MY_TOKEN=${MY_TOKEN}", a, --api-key, !env DLTUNE_API_KEY]',
            {"MY_TOKEN": "Fake", "DLTUNE_API_KEY": "Fake 'b'"},
        ),
        ({"args": {"key": "image", "max_tokens": 512}}, {"K": "image"}, "key: image", {}),
    ],
)
def test_a_secret_in_an_argument_is_stored_as_a_variable(
    path, monkeypatch, options, held, line, to_export
):
    for name, value in held.items():
        monkeypatch.setenv(name, value)
    record = tuned(Job().with_options({"target": "a:b"} | options))

    path.write_text(text := config_text(record))

    assert f" {line}\n" in text and "fake" not in text.lower()
    asked = [one.remedy for one in secret_findings(record) if one.severity == "warning"]
    steps = str(list(next_steps(masked(record), path)))
    assert len(asked) == len(to_export)
    assert all(f"{name}=..." in str(asked) and f"{name}=..." in steps for name in to_export)
    for name, value in to_export.items():
        monkeypatch.setenv(name, value)
    again = autotune.load(path).job
    assert again.non_default() == record.job.non_default()
    assert config_text(tuned(again)) == text and not list(secret_findings(tuned(again)))


PIECES = st.sampled_from([*"${}'\"\\ \n=;&:@é", "${", "token=", "://me:", "--pwd", FAKE])


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.lists(PIECES, max_size=6).map("".join), min_size=1, max_size=3))
def test_any_command_reads_back_the_same_once_its_secrets_are_exported(command):
    written = stored(record := tuned(Job(command=command)))
    values = {}
    for path, template in written.templates.items():
        pattern = "(.+)".join(map(re.escape, template.parts[::2]))
        found = re.fullmatch(pattern, command[path[1]], re.DOTALL)
        values |= zip(template.names, found.groups(), strict=True)

    text = config_text(record)

    with mock.patch.dict(os.environ, values):
        assert Document.parse(text, "test").data["job"]["command"] == command


def test_a_secret_that_is_typed_beside_a_variable_is_not_stored_either(path, monkeypatch):
    monkeypatch.setenv("DB_HOST", "host")
    path.write_text(f"job: {{args: {{url: !env 'db://me:{FAKE}@${{DB_HOST}}/x'}}}}")
    text = config_text(tuned(autotune.load(path).job))
    assert 'url: !env "db://me:${DLTUNE_PASSWORD}@${DB_HOST}/x"' in text


def test_a_variable_stays_one_word_of_a_command_and_is_written_back(path, monkeypatch):
    monkeypatch.setenv("KEY", "a 'b'; c")
    path.write_text("job:\n  command: !env python train.py --key=${KEY}")

    job = autotune.load(path).job
    path.write_text(config_text(tuned(job)))

    assert (
        job.command == autotune.load(path).job.command == ["python", "train.py", "--key=a 'b'; c"]
    )
    assert "${KEY}" in path.read_text()


def test_a_variable_is_needed_only_by_what_uses_it(path):
    path.write_text(
        "dataloader: {num_workers: 3}\njob:\n  target: a:b\n  args: {token: !env NOT_SET}"
    )

    config = autotune.load(path)

    assert (config.dataloader, config.job.target) == ({"num_workers": 3}, "a:b")
    assert "***" not in f"{config} {config.model_dump()} {pickle.loads(pickle.dumps(config))}"
    assert "--num-workers 3" in export(read_config(path), "args", []).text
    replaced = read_config(path).job.with_options({"args": {"token": FAKE}})
    replaced.require_variables()
    assert replaced.args == {"token": FAKE}
    for use in (lambda: config.job.args, lambda: autotune.check(path, args={"side": 1})):
        with pytest.raises(autotune.UsageError, match=r"line 4: .* NOT_SET is not set"):
            use()


def test_settings_never_get_a_stand_in_for_a_variable(path):
    path.write_text("dataloader: {num_workers: 3}\nenv: {A: !env NOT_SET}")
    for use in (autotune.load(path).apply_env, lambda: read_config(path)):
        with pytest.raises(autotune.UsageError, match="NOT_SET is not set"):
            use()
    path.write_text("dataloader: {num_workers: !env NOT_SET}")
    with pytest.raises(autotune.UsageError, match="NOT_SET is not set"):
        autotune.load(path)


def test_a_config_holds_its_secrets_and_prints_none(path):
    path.write_text(f"env: {{HF_TOKEN: Fake1}}\njob: {{args: {{token: {FAKE}}}}}")
    config = autotune.load(path)
    assert (config.env, config.job.args) == ({"HF_TOKEN": "Fake1"}, {"token": FAKE})
    assert "Fake" not in f"{config} {config!r} {config.job}"


@pytest.mark.parametrize(
    "text",
    [f"job: [{'x' * 35}, {{token: {FAKE}}}]", f"job: {{loader: {FAKE}, args: {{pw: {FAKE}}}}}"],
)
def test_a_refusal_holds_no_secret(path, text):
    path.write_text(text)
    for call in (autotune.load, autotune.check):
        with pytest.raises(autotune.UsageError) as raised:
            call(path)
        assert "Fake" not in repr(raised.value) + "".join(traceback.format_exception(raised.value))


@posix_shell
def test_the_command_to_paste_works(path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", 'Fake "a" $b')
    command = ["printf", "%s|", "--token", 'Fake "a" $b', '--header=$x: Fake "a" $b']
    record = masked(tuned(Job(command=command), train_command=command))

    (line,) = dict(next_steps(record, path))["Train with:"]

    assert "Fake" not in line
    assert subprocess.check_output(["sh", "-c", line], text=True) == "|".join([*command[2:], ""])


def test_the_code_to_paste_works(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", FAKE)
    args = {"token": FAKE, "db": {"url": f"db://me:{FAKE}@host/{{a}}"}, "side": 8}
    line = f"built = dict({', '.join(f'{key}={value!r}' for key, value in args.items())})"

    code = "\n".join(masked(masked(tuned(Job(args=args), snippet=[line]))).snippet)

    exec(code, names := {})
    assert "Fake" not in code and names["built"] == args


@posix_shell
@pytest.mark.parametrize("format_name", ["env", "python"])
def test_an_export_holds_no_secret_and_works(path, monkeypatch, format_name):
    monkeypatch.setenv("BLAND", "Fake 'one'")
    monkeypatch.setenv("HELD_TOKEN", "Fake3")
    env = "{A: !env 'x ${BLAND}', B_TOKEN: Fake $two, C_TOKEN: Fake3, D: plain}"
    path.write_text(f"dataloader: {{num_workers: 0}}\nenv: {env}")

    text = export(read_config(path), format_name, [], path).text

    command = ["sh", "-c", f"{text}env"]
    if format_name == "python":
        command = [sys.executable, "-c", f"{text}os.system('env')"]
    lines = subprocess.check_output(command, text=True).splitlines()
    assert "Fake" not in text
    assert {"A=x Fake 'one'", "B_TOKEN=Fake $two", "C_TOKEN=Fake3", "D=plain"} <= set(lines)


def test_progress_and_news_are_masked(path, monkeypatch):
    monkeypatch.setenv("BLAND", FAKE)
    monkeypatch.setenv("FOLD", "7")
    path.write_text("env: {A: !env BLAND, PART: !env FOLD}")
    autotune.load(path)
    console = Console(file=io.StringIO())

    ProgressDisplay(console, ()).tell(f"{FAKE} was refused")
    print_news(console, "PART=7 is set, for 7 workers.")
    print_news(console, Cause("hang", "Fake22x hangs", "-", stack="f(token='Fake22x')").finding())

    assert "Fake" not in console.file.getvalue()
    assert "PART=*** is set, for 7 workers." in console.file.getvalue()


def test_a_variable_that_only_the_trial_has_is_masked_before_it_leaves_the_trial(monkeypatch):
    monkeypatch.setenv("STORAGE_KEY", FAKE)
    monkeypatch.setenv("RUN_NAME", "baseline-2")
    assert describe(OSError(f"{FAKE} in baseline-2")).text == "OSError: *** in baseline-2"


def test_the_journal_holds_no_secret_and_resumes_with_a_new_one(tmp_path):
    journal, job = tmp_path / "journal", Job().with_options({"args": {"token": FAKE, "side": 1}})
    cause = Cause("sample-error", f"{FAKE} was refused", "-", stack="f(pwd='Fake2')")

    new_study(journal, job).tell(Trial(Settings(1), cause=cause))

    assert "Fake" not in journal.read_text()
    (trial,) = resumed_study(journal, job.with_options({"args": {"token": "Fake3"}})).trials()
    assert trial.cause.finding().message == "*** was refused"
    with pytest.raises(autotune.UsageError, match="had another args"):
        resumed_study(journal, job.with_options({"args": {"side": 2}}))


def test_the_report_of_an_old_record_holds_no_secret(path):
    job = {"target": "a:b", "args": {"bland": "fakevalue", "hf_key": FAKE}}
    old = {"status": "ok", "job": job, "notes": [f"fakevalue and {FAKE} were refused"]}
    (saved := path.with_suffix(".failed.json")).write_text(json.dumps(old))
    path.write_text("job: {args: {bland: !env NOT_SET}}")

    remember_variables(record := load_record(saved), saved)

    assert "fake" not in markdown(record).lower()


DATA = """
import os

class Rows(list):
    def __init__(self, token, bland, fails=False):
        super().__init__(range(64))
        assert (token, os.environ["MY_KEY"]) == (bland + "2", os.environ["OTHER"])
        self.fails = fails and f"{token} and {bland} were refused"

    def __getitem__(self, index):
        assert os.environ["MODE"] == "a"
        assert not self.fails, self.fails + dict(password="Fake4")["password"][:0]
        return index
"""


@pytest.mark.slow
def test_from_end_to_end(tmp_path, monkeypatch):
    (tmp_path / "data.py").write_text(DATA)
    job = "job: {target: 'data:Rows', args: {bland: !env HUB}, num_workers: 0, epochs: 2}"
    (tmp_path / "job.yaml").write_text(f"{job}\nenv: {{MODE: a, MY_KEY: !env OTHER}}")
    env = {"HUB": "Fake1", "OTHER": "Fake3x", "GITHUB_STEP_SUMMARY": "summary.md"}
    exported = env | {"DLTUNE_TOKEN": "Fake12"}

    tuning = dltune(tmp_path, "profile", "--config", "job.yaml", "--arg", "token=Fake12", env=env)
    unset = in_process(tmp_path, "check", env=env)
    failed = dltune(tmp_path, "check", "--json", "--arg", "fails=true", env=exported)
    ran = dltune(tmp_path, "run", "--", sys.executable, "-c", "print('fAKE12'.swapcase())", env=env)

    assert tuning.status == 0 and "DLTUNE_TOKEN=..." in tuning.stdout, tuning
    assert unset.status == 2 and "DLTUNE_TOKEN is not set" in unset.stderr
    assert "*** and *** were refused" in failed.stderr, failed
    assert (ran.status, ran.stdout) == (0, "Fake12\n")
    texts = [one.read_text() for one in tmp_path.glob("*.*") if one.name != "data.py"]
    texts += [text for one in (tuning, unset, failed) for text in (one.stdout, one.stderr)]
    assert "Fake" not in "".join([*texts, ran.stderr])
    assert "env:\n  MODE: a\n  MY_KEY: !env OTHER\n" in (tmp_path / "dltune.yaml").read_text()
