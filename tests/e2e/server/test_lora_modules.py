"""Many adapters on one base, from the command line and loaded at run time."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from harness import DEVICE, LOCAL_MPI, refusal, tonic, write_jsonl
from oracle import load, logprobs
from serving import serving
from tiny_policy import save_policy

CONFIGS = {
    "all": {"r": 8, "lora_alpha": 20, "target_modules": "all-linear"},
    "few": {
        "r": 4,
        "target_modules": ["q_proj", "v_proj", "down_proj"],
        "rank_pattern": {"v_proj": 6},
        "use_rslora": True,
    },
    "wide": {"r": 40, "target_modules": ["up_proj"]},
    "dora": {"r": 4, "target_modules": ["q_proj"], "use_dora": True},
    "head": {"r": 4, "target_modules": ["q_proj", "lm_head"]},
}
PROMPT = list(range(40, 90))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_policy(tmp_path_factory.mktemp("base"), eos_token_id=256)


@pytest.fixture(scope="module")
def adapted(base, tmp_path_factory):
    """The folder of adapters that peft has saved, and its models."""
    folder, models = tmp_path_factory.mktemp("adapters"), {}
    for seed, (name, fields) in enumerate(CONFIGS.items()):
        torch.manual_seed(seed)
        models[name] = get_peft_model(load(base), LoraConfig(init_lora_weights=False, **fields)).eval()
        models[name].save_pretrained(folder / name, save_embedding_layers=False)
    return folder, models


def reply_of(server, model):
    choice = server.complete(
        model=model, prompt=PROMPT, max_tokens=30, seed=1, logprobs=0, return_token_ids=True, ignore_eos=True
    )
    return choice["token_ids"], choice["logprobs"]["token_logprobs"]


def assert_is_from(model, reply):
    ids, found = reply
    assert found == pytest.approx(logprobs(model, [PROMPT + ids])[-len(ids) :].tolist(), abs=2e-4)


@pytest.mark.parametrize("ranks", [1, 2])
def test_one_batch_gives_each_adapter_what_peft_does(base, adapted, monkeypatch, ranks):
    if ranks > 1 and DEVICE != "cpu":
        pytest.skip("the ranks are processes on a CPU")
    for name, value in LOCAL_MPI.items():
        monkeypatch.setenv(name, value)
    folder, models = adapted
    names = ["all", "few", "wide"]
    flags = [
        "--dtype",
        "f32",
        "--tensor-parallel-size",
        ranks,
        "--served-model-name",
        "base",
        "--enable-lora",
    ]
    with serving(base, *flags, "--lora-modules", *(f"{name}={folder / name}" for name in names)) as server:
        with ThreadPoolExecutor(12) as pool:
            together = list(pool.map(lambda name: reply_of(server, name), [*names, "base"] * 3))
        assert together == [reply_of(server, name) for name in [*names, "base"]] * 3
        listed = openai.OpenAI(base_url=server.url + "/v1", api_key="none").models.list()
        assert [(one.id, getattr(one, "parent", None)) for one in listed] == [
            ("base", None),
            *((name, "base") for name in names),
        ]
        assert server.call("/v1/completions", {"model": "other", "prompt": "a"})[0] == 404
        assert (
            server.call("/v1/load_lora_adapter", {"lora_name": "x", "lora_path": str(folder / "all")})[0]
            == 403
        )
        assert server.call("/v1/unload_lora_adapter", {"lora_name": "all"})[0] == 403
    for model, reply in zip([*(models[name] for name in names), load(base)], together, strict=False):
        assert_is_from(model, reply)


def test_a_runs_adapter_has_its_own_template_in_every_api(base, tmp_path):
    template = tmp_path / "own.jinja"
    template.write_text(
        "{% for m in messages %}{{ m.role }} says {{ m.content }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}assistant says {% endif %}"
    )
    messages = [{"role": "user", "content": "Hi"}]
    data = write_jsonl(
        tmp_path / "chats.jsonl", [{"messages": [*messages, {"role": "assistant", "content": "Yes"}]}]
    )
    tonic(
        "train",
        "--model",
        base,
        "--lora",
        8,
        "--data",
        data,
        "--chat-template",
        template,
        "--steps",
        2,
        "--output-dir",
        tmp_path / "run",
    )
    with serving(base, "--dtype", "int8", "--lora-modules", f"mine={tmp_path / 'run'}") as server:
        for path, fields, count in [
            ("/v1/chat/completions", {"messages": messages, "max_tokens": 2}, "prompt_tokens"),
            ("/v1/messages", {"messages": messages, "max_tokens": 2}, "input_tokens"),
            ("/v1/responses", {"input": "Hi", "max_output_tokens": 16}, "input_tokens"),
        ]:
            _, reply = server.call(path, {"model": "mine", "cache_salt": path, **fields})
            assert (reply["model"], reply["usage"][count]) == (
                "mine",
                len("user says Hi") + 1 + len("assistant says "),
            )
            assert server.call(path, fields)[1]["usage"][count] == 5


def test_loading_and_unloading(base, adapted, tmp_path):
    folder, models = adapted
    allowed = shutil.copytree(folder, tmp_path / "allowed")
    (allowed / "link").symlink_to(folder / "all")
    weights = load_file(shutil.copytree(folder / "few", allowed / "nan") / "adapter_model.safetensors")
    save_file(
        {name: value * torch.nan for name, value in weights.items()},
        allowed / "nan/adapter_model.safetensors",
    )

    with serving(base, "--dtype", "f32", "--lora-dir", allowed, "--max-loras", 1) as server:

        def load_as(name, path):
            status, reply = server.call("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(path)})
            assert status == 200 or str(allowed) not in reply["error"]["message"]
            return status, reply.get("error", {}).get("message")

        for path in ("../allowed/../..", folder / "all", "link", "missing", "owner/name"):
            assert load_as("x", path) == (400, f"the server's --lora-dir has no folder {path}")
        for path, cause in {
            "wide": "--max-lora-rank",
            "dora": "magnitude",
            "head": "lm_head",
            "nan": "NaN",
            ".": "adapter_config",
        }.items():
            assert cause in load_as("x", path)[1]
        assert load_as("", "all")[0] == 400

        assert load_as("one", "all")[0] == 200
        assert_is_from(models["all"], reply_of(server, "one"))
        assert [load_as("one", "few")[0], load_as("two", "few")[0]] == [400, 409]
        assert server.call("/v1/unload_lora_adapter", {"lora_name": "one"})[0] == 200
        assert server.call("/v1/completions", {"model": "one", "prompt": "a"})[0] == 404

        # It takes the same name and slot, and none of the cached prefix.
        assert load_as("one", "few")[0] == 200
        assert_is_from(models["few"], reply_of(server, "one"))
        assert server.call("/v1/unload_lora_adapter", {"lora_name": base.name})[0] == 400


def test_mistakes_on_the_command_line(base, adapted, bf16_export):
    folder, _ = adapted
    serve = ["serve", base, "--port", 0, "--lora-modules"]
    assert "NAME=PATH" in refusal(*serve, folder / "all")
    assert "serve it as MODEL" in refusal(*serve, f"a={folder / 'dora'}")
    assert "adapter_config.json" in refusal(*serve, f"a={base}")
    assert "shape" in refusal("serve", bf16_export, "--port", 0, "--lora-modules", f"a={folder / 'all'}")
    assert "no base" in refusal("serve", folder / "all", "--port", 0, "--lora-modules", f"a={folder / 'few'}")
    assert "given twice" in refusal(*serve, f"a={folder / 'all'}", f"a={folder / 'few'}")
