import runpy
from pathlib import Path

import pytest

from rankbook._scrub.scrubber import Scrubber


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    monkeypatch.setenv("HOME", "/srv/people/mkowalski")
    monkeypatch.setenv("LOGNAME", "mkowalski")
    monkeypatch.setattr("socket.gethostname", lambda: "ampere-17.cs.example.edu")


def scrub(text, code="", **env):
    return Scrubber([code], env)(text)


@pytest.mark.parametrize(
    ("template", "secret"),
    [
        ("open('{}/data.pt')", "/srv/people/mkowalski"),
        ("File /home/{}/train.py", "bob"),
        (r"C:\Users\{}\train.py", "Bob"),
        ("/scratch/{}_runs/3", "mkowalski"),
        ("{}:4242:4242 [0] NCCL INFO", "ampere-17"),
        ("host: {}", "ampere-17.cs.example.edu"),
        ("tcp://{}:29500", "gpu-node-3"),
        ("os.environ['MASTER_ADDR'] = '{}'", "trainbox"),
        ("ping {}", "ip-10-1-2-3.ec2.internal"),
        ("Connection closed by peer [{}]:41234", "10.3.9.55"),
        ("NCCL INFO Using eth0:{}<0>", "10.0.0.7"),
        ("it is at {}.", "172.31.4.9"),
        ("server = '{}'", "11.6.1.9"),
        ("[{}]:80", "2a01:4f8:c17:1::2"),
        ("ether {}", "3c:ec:ef:12:34:56"),
        ("mail {}", "m.k@example.edu"),
        ("login('{}')", "hf_" + "aBcD" * 8),
        ("{}", "ghp_" + "a1B2" * 9),
        ("{}", "sk-proj-" + "x9Y8" * 6),
        ("{}", "AKIA" + "ABCD1234" * 2),
        ("wandb.login(key='{}')", "0123456789abcdef" * 2 + "01234567"),
        ("Authorization: Bearer {}", "abc123.def456"),
        ("https://me:{}@example.org/x", "opensesame"),
        ("password = '{}'", "correct horse"),
        ("{{'api_key': '{}'}}", "plainword"),
        ("MY_TOKEN={}", "q8w7e6r5t4"),
        ("train.py --hub-token {}", "q8w7e6r5t4"),
        ("{}", "Zm9vYmFyQmF6UXV4MTIzNDU2Nzg5MEFCQ0RFRg"),
        ("-----BEGIN RSA PRIVATE KEY-----\n{}\n-----END RSA PRIVATE KEY-----", "MIIEowIBAAKC"),
    ],
)
def test_removes(template, secret):
    assert secret not in scrub(template.format(secret))


@pytest.mark.parametrize(
    "text",
    [
        "nvidia-cusolver-cu12==11.6.1.9",
        "[conda] nvidia-curand-cu12   10.3.9.55   pypi_0",
        "cuDNN version: 9.10.2.21",
        "libcusolver.so.11.6.1.9",
        "we use 11.6.1.9",
        "tcp://127.0.0.1:29500 0.0.0.0 localhost [::1]",
        "x[1::2], x[2048::2], c10d::ProcessGroup, 14:35:18",
        "pad_token = '<pad>'; tokenizer = 'bert-base-uncased'; sort_key = 'loss'",
        "tokens = 4096; token = 'hello'; num_tokens=123456789",
        "revision='" + "0123456789abcdef" * 2 + "01234567'",
        'print("secret:",value,"!"); state_key = "layer1_weight"',
        "Qwen2VLForConditionalGenerationWithValueHead",
        "https://github.com/pytorch/pytorch/issues/1",
        "/home/user1 someone1 host1.invalid 192.0.2.1 SCRUBBED_1",
    ],
)
def test_leaves(text):
    assert scrub(text) == text


def test_a_user_called_root_keeps_the_word(monkeypatch):
    monkeypatch.setenv("HOME", "/root")
    monkeypatch.setenv("LOGNAME", "root")
    code = "root = 0\nprint('the root sends', '/root/x', '/data/root/x')"
    assert scrub(code, code) == code.replace("'/root/x", "'/home/user1/x")


def test_names_in_the_program_stay_and_are_pointed_out():
    code = "mkowalski = 1\nprint(f'{mkowalski}', a@b.weight)"
    scrubber = Scrubber([code], {})
    assert scrubber(code) == code
    assert scrubber.spared == ["mkowalski"]

    code = "mkowalski_lr = 'mkowalski'"
    assert scrub(code, code) == "mkowalski_lr = 'someone1'"


def test_equal_stays_equal_and_different_stays_different():
    assert scrub(["10.0.0.5:1", "10.0.0.55:1", "10.0.0.5"]) == [
        "192.0.2.1:1",
        "192.0.2.2:1",
        "192.0.2.1",
    ]


def test_a_secret_goes_wherever_it_turns_up_even_cut_short():
    texts = scrub(
        ["using swordfish-and-chips", "line 1: f('swordfish-an…"], DB_SECRET="swordfish-and-chips"
    )
    assert texts == ["using SCRUBBED_1", "line 1: f('SCRUBBED_1…"]


def test_the_summary_does_not_repeat_a_token():
    scrubber = Scrubber([], {})
    scrubber("hf_" + "aBcD" * 8)
    assert scrubber.summary() == ['token "hf_a…", now SCRUBBED_1']


CORPUS = runpy.run_path(str(Path(__file__).with_name("corpus") / "measure.py"))


def test_every_secret_of_the_corpus_goes():
    cases = list(CORPUS["cases"]("tuning-secrets"))
    assert len(cases) > 100
    # Half of a secret is too much.
    assert [
        text for text, secret in cases if any(h in scrub(text, text) for h in halves(secret))
    ] == []


def halves(secret):
    size = max(len(secret) // 2, 6)
    return secret[:size], secret[-size:]


def test_the_ordinary_lines_of_the_corpus_stay():
    assert CORPUS["false_hits"](CORPUS["ours"], "tuning") == []
