"""A command line leaves the worker without its secrets, and otherwise as it was."""

import shlex

import pytest

from runfold.producer.process.secrets import masked_command


def masked(line, **environ):
    return masked_command(shlex.split(line), environ)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--token hunter2 --lr 1", "--token *** --lr 1"),
        ("--hf_token=hunter2", "--hf_token=***"),
        ("--password='hunter2 and more'", "--password=***"),
        ("--password -hunter2", "--password ***"),
        ("--wandbApiKey hunter2", "--wandbApiKey ***"),
        ("--AWS_SECRET_ACCESS_KEY hunter2", "--AWS_SECRET_ACCESS_KEY ***"),
        ("LOG.API_KEY hunter2 LOG.EVERY 5", "LOG.API_KEY *** LOG.EVERY 5"),
        ("+logger.api_key=hunter2 lr=1", "+logger.api_key=*** lr=1"),
        ("--url redis://:hunter2@db:6379/0", "--url redis://***@db:6379/0"),
        ("--url=redis://me:hun@ter/2@db", "--url=redis://***@db"),
        ("'redis://db?password=hunter2&db=1'", "'redis://db?password=***&db=1'"),
        ("""--kw '{"api_key": "hunter 2", "n": 1}'""", """--kw '{"api_key": ***, "n": 1}'"""),
        ("--set 'db.password=hunter2'", "--set db.password=***"),
        ("--env=HF_TOKEN=hunter2", "--env=HF_TOKEN=***"),
        ("-H 'Authorization: Bearer hunter2'", "-H 'Authorization: ***'"),
        ("--then 'upload --token hunter2 now'", "--then 'upload --token *** now'"),
        ("""-c 'login(token="hunter2")'""", "-c 'login(token=***)'"),
        (f"--hub hf_{'x' * 34}", "--hub ***"),
        ("--notify https://hooks.slack.com/services/T/B/x", "--notify https://hooks.slack.com/***"),
    ],
)
def test_a_secret_is_masked(line, expected):
    assert masked(line) == expected


@pytest.mark.parametrize(
    "line",
    [
        "python train.py --max-tokens 512 --tokenizer gpt2 --token-budget 9 --keys a,b",
        "python train.py --use-token --lr 3e-4 model.monkey=1 --passes 2",
        "python -m pkg --data s3://bucket/key --note 'the key idea' --author me",
    ],
)
def test_what_is_no_secret_stays(line):
    assert masked(line, PWD="train.py", SOME_TOKEN="1") == line


def test_the_value_of_a_secret_variable_is_masked_wherever_it_stands():
    assert masked("-k abcdef123 x=abcdef123", WANDB_API_KEY="abcdef123") == "-k *** x=***"
