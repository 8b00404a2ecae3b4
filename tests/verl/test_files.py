"""What a launch names and `from-verl` reads: the model's configuration, and a file of tools. Neither is ever run."""

import json
import shutil

import pytest

from tailrace.verl import convert
from tests import vision
from tests.verl.test_conversion import load, words

TOOLS = """
raise SystemExit("it ran")

@function_tool
def add(a: int, b: int): ...

@verl.tools.function_tool("search")
async def search(query: str): ...

@functools.cache
def helper(): ...
"""


def line_on_the_model(result):
    (line,) = (line for line in result.stderr.splitlines() if " actor_rollout_ref.model.path=" in line)
    return line


@pytest.fixture
def configured(tiny_model, tmp_path):
    """configured(**changes) -> a folder that has only a config.json."""

    def configured(**changes):
        config = json.loads((tiny_model() / "config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps(config | changes))
        return tmp_path

    return configured


def test_a_model_is_checked_without_its_weights(from_verl, configured):
    result = from_verl(*words(f"M.path={configured()}"))
    assert result.exit_code == 0
    assert line_on_the_model(result).endswith("it can be trained, in the fast tier")


@pytest.mark.parametrize(
    ("changes", "launch", "cause"),
    [
        ({"model_type": "t5"}, "", "encoder-decoder"),
        ({"model_type": "unheard_of"}, "", "does not know"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "", "trust_remote_code"),
        ({}, "A.megatron.router_replay.mode=R3", "routing_replay"),
        ({}, "M.lora_rank=8 M.target_modules=[linear_qkv]", "linear_qkv"),
        ({}, "data.image_key=images", "text alone"),
    ],
)
def test_a_model_that_cannot_be_trained_so_is_refused_at_once(from_verl, configured, changes, launch, cause):
    result = from_verl(*words(f"M.path={configured(**changes)} {launch}"))
    assert (result.exit_code, result.stdout) == (2, "")
    (refusal,) = (line for line in result.stderr.splitlines() if line.startswith("refused"))
    assert cause in refusal


def test_a_vision_model_with_no_key_for_images_gets_a_remark(from_verl, tmp_path):
    vision.save(tmp_path, "gemma3")
    assert "give data.image_key=images" in line_on_the_model(from_verl(*words(f"M.path={tmp_path}")))


def test_what_only_the_launchs_hardware_cannot_do_is_a_remark(from_verl, configured):
    result = from_verl(*words(f"M.path={configured()} R.name=vllm R.tensor_model_parallel_size=3"))
    assert result.exit_code == 0
    assert "but not with the words for the launch's own hardware" in line_on_the_model(result)


def test_a_models_own_code_is_not_run_even_if_it_is_trusted(from_verl, configured):
    folder = configured(model_type="own", auto_map={"AutoConfig": "own.Config"})
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    result = from_verl(*words(f"M.path={folder} M.trust_remote_code=True"))
    assert "trust_remote_code: true" in result.stdout and "not checked" in line_on_the_model(result)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize("path", ["/cluster/models/qwen", "~/models/absent", "Org/Model"])
def test_a_model_that_is_out_of_reach_converts_and_is_said_to_be_unchecked(from_verl, path):
    result = from_verl(*words(f"M.path={path}"))
    assert result.exit_code == 0 and "not checked" in line_on_the_model(result)


def test_a_model_of_the_hub_is_refused_by_its_name(from_verl, configured, monkeypatch, tmp_path_factory):
    file = shutil.copy(configured(model_type="t5") / "config.json", tmp_path_factory.mktemp("snapshot"))
    monkeypatch.setattr("tailrace.verl.trainable.get_hf_file_metadata", lambda *_, **__: None)
    monkeypatch.setattr("tailrace.verl.trainable.hf_hub_download", lambda *_: file)
    assert ": Org/Model is an encoder-decoder" in line_on_the_model(from_verl(*words("M.path=Org/Model")))


@pytest.mark.parametrize(
    ("limits", "turns"),
    [
        ("", 512),
        ("R.multi_turn.max_assistant_turns=5", 5),
        ("R.multi_turn={max_assistant_turns:5,max_user_turns:2}", 3),
    ],
)
def test_the_marked_functions_become_the_tools(tmp_path, limits, turns):
    (file := tmp_path / "tools.py").write_text(TOOLS, encoding="utf-8-sig")
    tools = load(convert(words(f"R.multi_turn.function_tool_path={file} {limits}"))).tools
    assert (tools.functions, tools.max_turns, tools.max_output_tokens) == (
        [f"{file}:add", f"{file}:search"],
        turns,
        256,
    )


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (None, "No such file"),
        ("def f(:", "as Python"),
        ("def f(): ...", "no function marked"),
        ("@function_tool('g')\ndef f(): ...", "another name"),
        ("@function_tool(schema=S)\ndef f(): ...", "schema"),
    ],
)
def test_tools_that_cannot_be_taken_over_are_refused(tmp_path, code, cause):
    if code:
        (tmp_path / "tools.py").write_text(code)
    notes = convert(words(f"R.multi_turn.function_tool_path={tmp_path / 'tools.py'}")).notes
    (refusal,) = (note for note in notes if note.verdict == "refused")
    assert cause in refusal.text
