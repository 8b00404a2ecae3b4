import re
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from tailrace import InputError
from tailrace.config import dump_settings, load_settings, plain_settings
from tailrace.config.settings import PRESETS


def test_later_sources_win_and_exponents_are_numbers(tmp_path):
    (file := tmp_path / "a.yaml").write_text("seed: 1\ntrain: {lr: 1e-6, steps: 7}\nreward:\n  kwargs: {eps: 1e-3}\n")
    assert load_settings(file).train.lr == 1e-6
    settings = load_settings(str(file), "train.lr=2e-6", "reward.kwargs.top=5e2", {"seed": 2, "train.warmup_steps": 3})
    assert (settings.seed, settings.train.lr, settings.train.steps, settings.train.warmup_steps) == (2, 2e-6, 7, 3)
    assert settings.reward.kwargs == {"eps": 1e-3, "top": 500.0}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(tmp_path, encoding):
    (file := tmp_path / "a.yaml").write_text("data:\r\n\r\n  system_prompt: Grüße\r\nrollout:\r\n", encoding=encoding)
    assert load_settings(file).data.system_prompt == "Grüße"


@pytest.mark.parametrize("text", ["007", "1e3", "2026-01-01", "true", "Say: hi # there", "[a", "a=b"])
@pytest.mark.parametrize("key", ["run_dir", "data.system_prompt", "model.path"])
def test_text_stays_as_typed(key, text):
    value = load_settings(f"{key}={text}")
    for name in key.split("."):
        value = getattr(value, name)
    assert value == text


@pytest.mark.parametrize(
    ("text", "strings"),
    [
        *((typed, [typed]) for typed in ("</answer>", "####", "Question:", "42", " a, b ", r"\boxed")),
        (r'["\n\n", "[/INST]"]', ["\n\n", "[/INST]"]),
        (r'"\n"', ["\n"]),
        ("null", []),
    ],
)
def test_a_stop_string_stays_as_typed_unless_it_is_quoted_or_a_list(tmp_path, text, strings):
    settings = load_settings(f"rollout.stop={text}")
    (file := tmp_path / "config.yaml").write_text(dump_settings(settings))
    assert settings.rollout.stop == load_settings(file).rollout.stop == strings


def test_paths_and_lists_of_paths():
    assert load_settings("data.train=a.csv").data.train == ["a.csv"]
    assert load_settings("data.train=[a.csv, hf://o/n/train]").data.train == ["a.csv", "hf://o/n/train"]
    assert load_settings({"data": {"val": Path("b"), "train": None}}).data.val == ["b"]


def test_a_pattern_of_files_is_not_taken_for_an_alias():
    assert load_settings("data=**/*.jsonl").data.train == ["**/*.jsonl"]
    assert load_settings("data.val=[*.csv, a/*.tsv, *.parquet ]").data.val == ["*.csv", "a/*.tsv", "*.parquet"]


def test_teachers_can_be_given_one_by_one():
    distill = load_settings("distill.teacher.open/ai=a", "distill.teacher.code=b", "distill.teacher.shell=a").distill
    assert (distill.teachers, distill.teacher_for("shell"), distill.teacher_for("code")) == (["a", "b"], 0, 1)


def test_null_as_a_word_switches_a_section_off_and_an_empty_section_changes_nothing():
    given = {"distill": "teacher", "tools": "a.py:f"}
    assert load_settings(given, "distill=null", "tools=null") == load_settings()
    assert load_settings(given, {"distill": None, "tools": None}) == load_settings(given)


def test_epochs_alone_lift_the_step_limit():
    assert load_settings("train.epochs=3").train.steps is None
    assert load_settings("train.epochs=3", "train.steps=5").train.steps == 5
    assert load_settings("train.epochs=null").train.steps == 100


def test_the_resolved_settings_read_back(tmp_path):
    settings = load_settings("run_dir=007", "train.epochs=2", "data.train=a.csv", "data.template_options.x=[1, no]")
    (file := tmp_path / "config.yaml").write_text(dump_settings(settings))
    assert load_settings(file) == settings


def test_what_json_lacks_reads_back(tmp_path):
    settings = load_settings("reward.kwargs={limit: .inf, by_level: {1: 0.5}, since: 2026-01-02}")
    assert load_settings(recorded(tmp_path, settings)) == settings


def recorded(folder, settings, *, listed=True):
    """Without `listed`, as the first release wrote it."""
    (file := folder / "config.yaml").write_text(dump_settings(settings))
    if not listed:
        YAML().dump(plain_settings(settings), file)
    return file


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize(
    ("first", "later"),
    [
        *(("algorithm.kl_coef=0.1", f"algorithm={name}") for name in PRESETS),
        *((f"algorithm={name}", "algorithm=grpo") for name in PRESETS),
        ("algorithm=gspo algorithm.clip_high=0.3", "algorithm=dapo"),
        ("seed=1", "train.epochs=2"),
        ("train.steps=7", "train.epochs=2"),
        ("train.epochs=2", "train.epochs=null"),
        ("train.epochs=2 train.steps=100", "train.epochs=3"),
        ("seed=1", "algorithm.overlong_buffer=9"),
        ("algorithm.overlong_buffer=9", "algorithm.overlong_buffer=null"),
    ],
)
def test_a_runs_file_takes_an_override_as_its_command_would(tmp_path, first, later, listed):
    file = recorded(tmp_path, settings := load_settings(*first.split()), listed=listed)
    assert load_settings(file) == settings
    assert load_settings(file, later) == load_settings(*first.split(), later)


def test_a_choice_that_equals_the_default_stands_through_resumes(tmp_path):
    file = recorded(tmp_path, load_settings("algorithm.clip_high=0.2", "train.steps=100"))
    settings = load_settings(recorded(tmp_path, load_settings(file)), "algorithm=dapo", "train.epochs=2")
    assert (settings.algorithm.clip_high, settings.algorithm.clip_dual, settings.train.steps) == (0.2, 10, 100)


def test_a_runs_file_has_every_value_and_can_be_edited(tmp_path):
    content = YAML(typ="safe").load(recorded(tmp_path, load_settings()))
    assert (content["algorithm"]["clip_high"], content["train"]["steps"]) == (0.2, 100)
    content["algorithm"] |= {"name": "dapo", "clip_dual": 5}
    assert load_settings(content) == load_settings("algorithm=dapo", "algorithm.clip_dual=5")


def test_a_runs_file_wins_over_an_earlier_source(tmp_path):
    assert load_settings("algorithm.clip_high=0.5", recorded(tmp_path, load_settings())) == load_settings()


def repeated(form):
    levels = (f"l{n + 1}: &l{n + 1} " + form.format(", ".join([f"*l{n}"] * 9)) for n in range(12))
    return f"{{l0: &l0 {{a: 1}}, {', '.join(levels)}}}"


@pytest.mark.parametrize("in_file", [True, False])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("&a {b: *a}", "contains itself"),
        ("&a {<<: *a}", "contains itself"),
        ("{a: " * 900 + "}" * 900, "64 levels"),
        ("{a: " * 70 + "}" * 70, "64 levels"),
        (repeated("[{}]"), "aliases repeat"),
        (repeated("{{<<: [{}]}}"), "aliases repeat"),
        ("{a: 2026-13-01}", "quotes"),
        ("{key: sk-4711", "line 1"),
        ("{key: sk-4711, key: sk-4711}", 'duplicate key "key"'),
        ("{key: *sk-4711}", "quotes"),
        ("{key: !sk-4711 }", "quotes"),
        ("{key:sk-4711}", "a colon and a space"),
        ("sk-4711", "dictionary"),
    ],
    ids=lambda text: text[:24],
)
def test_bad_yaml_is_refused_in_one_line_that_quotes_no_secret(tmp_path, text, message, in_file):
    (file := tmp_path / "a.yaml").write_text(f"reward.kwargs: {text}")
    with pytest.raises(InputError, match=message) as refusal:
        load_settings(file if in_file else f"reward.kwargs={text}")
    assert "\n" not in str(refusal.value)
    assert "sk-4711" not in str(refusal.value)


def test_a_circular_dictionary_and_an_endless_key_are_refused():
    kwargs = {}
    kwargs["self"] = kwargs
    for source in ({"reward.kwargs": kwargs}, "reward.kwargs" + ".a" * 900 + "=1"):
        with pytest.raises(InputError, match="kwargs contains itself, or is nested more than 64 levels deep"):
            load_settings(source)


def test_aliases_and_merges_within_the_limit_are_read():
    settings = load_settings("reward.kwargs={a: &a {x: 1}, b: *a, c: {<<: *a, y: 2}}")
    assert settings.reward.kwargs == {"a": {"x": 1}, "b": {"x": 1}, "c": {"x": 1, "y": 2}}


def test_a_callers_dictionary_is_left_alone():
    kwargs = {"a": 1}
    assert load_settings({"reward": {"kwargs": kwargs}}, "reward.kwargs.b=2").reward.kwargs == {"a": 1, "b": 2}
    assert kwargs == {"a": 1}


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("lr=1e-6", "lr is not a setting. Did you mean train.lr?"),
        ("train.learning_rate=1", "Did you mean train.lr?"),
        ("rolout.group_size=4", "Did you mean rollout.group_size?"),
        ("train.max_staleness=4", "Did you mean max_staleness?"),
        ("train.lr.x=4", "train.lr.x is not a setting"),
        ("train=4", "train is a section"),
        ("train.steps=many", "train.steps cannot be 'many'"),
        ("train.steps=true", "train.steps cannot be True"),
        ("train.steps=2.5", "train.steps cannot be 2.5"),
        ("train.lr=.nan", "train.lr cannot be nan"),
        ("max_staleness=-1", "max_staleness cannot be -1"),
        ("rollout.temperature=0", "rollout.temperature cannot be 0"),
        ('rollout.stop=[""]', "rollout.stop cannot be ''"),
        (r"rollout.stop=\n", "for a new line write"),
        ("rollout.top_p=1.5", "rollout.top_p cannot be 1.5"),
        ("data.train=[a", "data.train: cannot read the value"),
        ("device=tpu", "device cannot be 'tpu'"),
        ("nowhere.yaml", "nowhere.yaml: No such file"),
    ],
)
def test_a_wrong_setting_is_named(word, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_settings(word)


@pytest.mark.parametrize(
    ("content", "message"),
    [("seed: 1\nseed: 2", 'duplicate key "seed"'), ("train:\n\tlr: 1", "line 2"), ("- a", "should hold settings")],
)
def test_a_wrong_file_is_named(tmp_path, content, message):
    (file := tmp_path / "a.yaml").write_text(content)
    with pytest.raises(InputError, match=f"(?s)a.yaml.*{message}"):
        load_settings(file)
