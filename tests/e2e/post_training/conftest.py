import pytest

from harness import write_jsonl
from tiny_policy import RECORDS, save_policy


@pytest.fixture(scope="session")
def policy(tmp_path_factory):
    return save_policy(tmp_path_factory.mktemp("policy"))


@pytest.fixture(scope="session")
def teacher(tmp_path_factory):
    return save_policy(tmp_path_factory.mktemp("teacher"), "qwen2", hidden_size=144, num_hidden_layers=1)


@pytest.fixture(scope="session")
def prompts(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("prompts") / "prompts.jsonl", RECORDS)
