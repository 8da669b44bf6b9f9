"""What counts as a secret, and what only looks like one. Every secret here is made up."""

import shlex
from urllib.parse import quote

import pytest

from autotune.core.secrets.masking import mask, masked_arguments, remember

FAKE = "Fake00notreal"
COMMIT = "0123456789abcdef0123456789abcdef01234567"
RANDOM = "fAkE1" * 6

SECRET_ARGUMENTS = [
    *(
        f"--{flag} {FAKE}"
        for flag in ("token", "hf-key", "key", "db-pwd", "dbpass", "roboflow_key")
    ),
    *(f"--{flag}={FAKE}" for flag in ("api-key", "clientSecret", "sas", "auth", "secret-key-base")),
    *(f"{name}={FAKE}" for name in ("HF_TOKEN", "+logger.wandb_key", "PGPASSWORD", "HF_TOKEN_RO")),
    *(f"'--password=ab{mark}{FAKE}'" for mark in ';&,/ "@#)'),
    *(f"--db 'postgres://me:ab{mark}{FAKE}@db/x'" for mark in ("", "/", "@", "#", "?", ":")),
    "--password Fake",
    "--pass Fake2",
    "--password 'Fake two words'",
    "--api-key Fakeword",
    f"--arg=token={FAKE}",
    f"--user me:{FAKE}",
    f"-u me:{FAKE}",
    f"--url redis://:{FAKE}@cache:6379",
    f"--url 'https://example.invalid/x?a=1&X-Amz-Signature={FAKE}&b=2'",
    f"--url 'https://example.invalid/x?key={FAKE}'",
    f"--notify https://hooks.example.invalid/services/T000/B000/{FAKE}",
    f"--slack-webhook https://example.invalid/{FAKE}",
    f"--header 'X-Api-Key: {FAKE}'",
    f"--header 'Authorization: Basic {FAKE}'",
    f"--header 'Cookie: a=b; session={FAKE}'",
    f"--odbc 'Server=db;Uid=me;Pwd={FAKE};Database=x'",
    f"--odbc 'Pwd={FAKE};Server=db'",
    f"--dsn 'host=db password={FAKE} user=me'",
    f"--dsn scott/{FAKE}@db/orcl",
    f"--config '{{password: {FAKE}}}'",
    f"""--config '{{"s3": {{"secret": "{FAKE}"}}}}'""",
    f"bash -c 'HF_TOKEN={FAKE} python train.py --lr 1'",
    f"bash -c 'python train.py --token {FAKE} --lr 1'",
    f"--anything {'hf' + '_Fake' + 'x' * 20}",
]
HEALTHY_ARGUMENTS = [
    "--max-tokens 512 --tokenizer gpt2 --tokens-per-batch 4096 --token-mixer Conv1dMixer2",
    "--key image --key input_ids --label-key label2 sort_key=length --key train/images_256",
    "--pad-token [PAD] --eos_token '</s>' pad_token=PAD pad_token_id=50256 --think-token '<t>'",
    "--instance-token sks --token cls token=anon use_auth_token=true --use-auth-token data/train",
    "--use-auth-token --fp16 --token --fp16 --password '' --token $HF_TOKEN token=${oc.env:T}",
    "bypass=all --pass 2 --lowpass 4000 --first-pass encoder --auth none --signature serving",
    f"--revision {COMMIT} --cache-key {COMMIT} --model meta-llama/Llama-3.1-8B-Instruct",
    "--credentials creds.json --private-key ~/.ssh/id_rsa --token-file /run/secrets/token",
    "--password-file pw --secret-name prod/db --key datasets/2024a/Shard0001x.tar --keys a,b",
    "PWD=/home/me OLDPWD=/tmp TOKENIZERS_PARALLELISM=false SSH_AUTH_SOCK=/tmp/ssh-aB3dE5fG/agent.1",
    "https://example.invalid:8080/a@b git@example.invalid:x/y s3://bucket/key@v2",
    "docker run --user 1000:1000 python -u train.py --arch Wav2Vec2ForSequenceClassification",
    "--out {scratch} --dir sk-learn-experiments-with-long-names hf_hub_download_cache_folder_name",
    "env DATA_KEY=train_images SPLIT_KEY=validation python train.py --cls-token learned",
    "--token bpe --key pixel_values_224x2 cls_pw=1.0 --pw 1e-3",
    "--state-key model_ema_state_dict --key imagenet21k --key encoder.layers.0.weight",
]


@pytest.mark.parametrize("command", SECRET_ARGUMENTS)
def test_a_secret_in_a_command_is_masked(command):
    words = masked_arguments(shlex.split(command))
    assert "Fake" not in str(words) and "***" in str(words)


@pytest.mark.parametrize("command", HEALTHY_ARGUMENTS)
def test_a_command_that_only_looks_alike_stays(command):
    words = shlex.split(command)
    assert masked_arguments(words) == words
    assert mask(command) == command and mask(repr(words)) == repr(words)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ('fetch(i, password = "Fake")', 'fetch(i, password = "***")'),
        ('password: str = "Fake"', 'password: str = "***"'),
        ("{'password': 'Fa\\'ke', 'user': 'me'}", "{'password': '***', 'user': 'me'}"),
        ('os.environ["HF_TOKEN"] = "Fake"', 'os.environ["HF_TOKEN"] = "***"'),
        (f'os.getenv("HF_TOKEN", "{FAKE}")', 'os.getenv("HF_TOKEN", "***")'),
        ('get(i, auth=("me", "Fake"))', 'get(i, auth=("me", "***"))'),
        ('HTTPBasicAuth(user, "Fake")', 'HTTPBasicAuth(user, "***")'),
        ('ftp.login("me", "Fake")', 'ftp.login("me", "***")'),
        ('Rows(token="Fake-cut-sho...', 'Rows(token="***'),
        (f'Minio(host, "{RANDOM}")', 'Minio(host, "***")'),
        ("Command '['x', '--token', 'Fake']' failed", "Command '['x', '--token', '***']' failed"),
        ("train.py --api-key Fake --lr 1", "train.py --api-key *** --lr 1"),
        ("bad DSN: host=db password=fake user=me", "bad DSN: host=db password=*** user=me"),
        ("404 for https://me:Fake@example.invalid/x", "404 for https://me:***@example.invalid/x"),
        (f"GET /x?sig={FAKE}&b=2", "GET /x?sig=***&b=2"),
        (f"PUT https://example.invalid/up/{RANDOM}/a", "PUT https://example.invalid/up/***/a"),
        (f"POST /services/T000/B000/{FAKE} to a host", "POST /services/T000/B000/*** to a host"),
        (f"Authorization: Bearer {FAKE}", "Authorization: Bearer ***"),
        (f"Invalid token: {FAKE}.", "Invalid token: ***."),
    ],
)
def test_only_the_secret_is_taken_from_a_line(text, shown):
    assert mask(text) == mask(shown) == shown


@pytest.mark.parametrize(
    "text",
    [
        "def __init__(self, token: str, password=None, key=len):",
        "connect(password=password, token=args.token, api_key=os.environ['KEY'])",
        "self.token = token",
        "token = tokens[i]",
        "secret = load_secret(name)",
        'if token == "hello":',
        'rows.sort(key=lambda row: row["length"])',
        'columns = ["token", "label"]',
        'url = "https://example.invalid/?token=" + token',
        'get(f"https://{user}:{password}@db", headers={"Authorization": f"Bearer {token}"})',
        "KeyError: 'token'",
        "Invalid token: expired. Bearer authentication is needed.",
        'File "/tmp/pytest-3/secrets/token.py", line 3, in password',
        "/home/me/auth/token.py:12",
        f"No such file: '/data/n01440764/ILSVRC2012_val_00000293.JPEG' at '{COMMIT}'",
        "cannot import name 'Wav2Vec2ForSequenceClassification'",
        "Set it first: export HF_TOKEN=...",
    ],
)
def test_code_and_prose_that_only_look_alike_stay(text):
    assert mask(text) == text


def test_arguments_are_masked_by_their_key_at_any_depth():
    given = {"db": {"password": 123456, "port": 5432}, "auth": ["me", "fake"], "key": "image"}
    shown = {"db": {"password": "***", "port": 5432}, "auth": ["me", "***"], "key": "image"}
    assert masked_arguments(given) == shown


@pytest.mark.parametrize(
    ("name", "value", "is_secret"),
    [
        ("STORAGE_KEY", "FakeInEnv222", True),
        ("ROBOFLOW_KEY", "made-up-value", True),
        ("DB_PASSWORD", "fakefake", True),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/etc/keys/gcs.json", False),
        ("PWD", "/workspace", False),
        ("GIT_COMMIT", COMMIT, False),
        ("HF_TOKEN", "1", False),
    ],
)
def test_a_variable_whose_name_says_so_is_masked_anywhere(monkeypatch, name, value, is_secret):
    monkeypatch.setenv(name, value)
    assert mask(f"denied for {value}") == f"denied for {'***' if is_secret else value}"


def test_only_the_password_of_a_url_in_the_environment_is_secret(monkeypatch):
    monkeypatch.setenv("DATABASE_URL", f"postgres://me:{FAKE}@db.example.invalid/x")
    assert mask(f"{FAKE} failed at db.example.invalid") == "*** failed at db.example.invalid"


def test_a_known_secret_is_masked_however_it_is_spelt_or_cut():
    secret = "made up/'fake'\\\"value+é"
    remember("x", secret)
    remember("y", f"https://example.invalid/push/{FAKE}")

    for text in (repr(secret), quote(secret, ""), shlex.quote(secret), f"{secret[:14]}..."):
        assert "fake" not in mask(f"got {text}")
    assert mask(f"{secret[9:]} was refused") == "*** was refused"
    assert mask(f"POST /push/{FAKE} to example.invalid") == "POST /push/*** to example.invalid"


def test_a_long_chain_of_names_is_no_trouble():
    assert masked_arguments(["a=" * 2000]) == ["a=" * 2000]
