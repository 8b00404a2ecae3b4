import json

import pytest

from tailrace.config import dump_settings, load_settings, plain_settings, public_settings, scrub

SECRET = "Zq81xw7Lm20vTT93"


@pytest.mark.parametrize(
    "word",
    [
        f"reward.kwargs.api_key={SECRET}",
        f"reward.kwargs.x={SECRET}",
        f"reward.kwargs.auth=[me, {SECRET}]",
        f"reward.kwargs.headers.Authorization=Bearer {SECRET}",
        f"reward.kwargs.judges=[{{name: a, with: {SECRET}}}]",
        f"reward.kwargs.url=https://me:{SECRET}@judge.example/v1",
        f"reward.kwargs.url=https://judge.example/v1?code={SECRET}&n=1",
        f"reward.kwargs.url=https://judge.example/hooks/{SECRET}",
        f"reward.kwargs.dsn=host=db password={SECRET}",
        f"rollout.vllm.hf_token={SECRET}",
        f"rollout.vllm.model_loader_extra_config.id={SECRET}",
        f"data.template_options.apiKey={SECRET}",
        f"data.train=https://me:{SECRET}@files.example/a.csv",
        f"model.path=https://files.example/model?signature={SECRET}",
    ],
)
def test_a_secret_is_hidden_whatever_its_name_and_is_kept_for_a_resume(word, tmp_path):
    settings = load_settings(word)
    assert SECRET not in json.dumps(public := public_settings(settings))
    assert public_settings(load_settings(public)) == public
    scrubbed = scrub(f"401 from judge.example: {SECRET} is wrong. {plain_settings(settings)}", settings)
    assert SECRET not in scrubbed
    assert scrubbed.startswith("401 from judge.example: ")
    (file := tmp_path / "config.yaml").write_text(dump_settings(settings))
    assert load_settings(file) == settings


@pytest.mark.parametrize(("name", "value"), [("password", "swordfish"), ("pin", 4821), ("account", 820417759301)])
def test_a_secret_may_be_a_plain_word_or_a_number(name, value):
    settings = load_settings(f"reward.kwargs.{name}={value}")
    assert public_settings(settings)["reward"]["kwargs"] == {name: "<hidden>"}
    assert scrub(f"refused {value}", settings) == f"refused <reward.kwargs.{name}>"


def test_a_secret_is_found_as_python_json_and_addresses_escape_it():
    settings = load_settings({"reward.kwargs.password": "a\\é b+"})
    text = r"""'a\\é b+' "a\\\u00e9 b+" a%5C%C3%A9+b%2B"""
    assert scrub(text, settings) == """'<K>' "<K>" <K>""".replace("K", "reward.kwargs.password")


def test_what_is_harmless_stays_in_view():
    settings = load_settings(
        "reward.kwargs={scale: 0.5, max_tokens: 4096, mode: strict, use_key: true}",
        "rollout.vllm={max_num_batched_tokens: 8192, kv_cache_dtype: fp8}",
        "data.template_options={eos_token: <|im_end|>, date_string: 1 May 2026}",
        "data.train=hf://owner/name@main/a.csv",
        "data.system_prompt=Is x=1?",
    )
    assert public_settings(settings) == plain_settings(settings)
    assert scrub("strict 4096 fp8", settings) == "strict 4096 fp8"
