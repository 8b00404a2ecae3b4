import pytest

from tailrace.verl import convert
from tailrace.verl.command import read_command
from tailrace.verl.grammar import parse_value


def refused(*words):
    return {note.key: note.text for note in convert(words).notes if note.verdict == "refused"}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-6", 1e-6),
        ("0.", 0.0),
        ("-1", -1),
        ("1_000", 1000),
        ("007", "007"),
        ("'7'", "7"),
        ("TRUE", True),
        ("null", None),
        ("", ""),
        ("a b#c:d", "a b#c:d"),
        (r"a\,b\=c", "a,b=c"),
        (r"'it\'s'", "it's"),
        (r'"a\n, [b]"', r"a\n, [b]"),
        (r"'a\\'", "a\\"),
        ("""['a', "b",c, ${x.y}]""", ["a", "b", "c", "${x.y}"]),
        (r"{layers.\{*\}:{},a\:b:1}", {"layers.{*}": {}, "a:b": 1}),
        ("{a:1,b:{c:[2, false]},d:{}}", {"a": 1, "b": {"c": [2, False]}, "d": {}}),
    ],
)
def test_values_are_read_as_hydra_reads_them(text, value):
    assert repr(parse_value(text)) == repr(value)


@pytest.mark.parametrize("text", ["1,2", "[a", "'a", "a=b", "{a}", "[a]b", "[a}", "{a:1"])
def test_what_hydra_does_not_take_as_one_value_is_an_error(text):
    with pytest.raises(ValueError):
        parse_value(text)


def test_later_words_win_add_merge_and_remove():
    command = read_command(["a.b=1", "++a.b=2", "+c={d:1,e:{f:2}}", "c={d:3}", "g.h=1", "~g", "i.j=1", "~i.j=1"])
    assert command.values == {"a.b": 2, "c.d": 3, "c.e.f": 2}
    assert set(command.notes) == {"g", "g.h", "i.j"}


PASTED = """VLLM_USE_V1=1 python3 -m verl.trainer.main_ppo \\\r
    --config-path config --config-name='ppo_trainer.yaml' \\\r
    data.train_files="['a.parquet', 'b c.parquet']" \\\r
    data.val_files=[v, w]\\\r
    actor_rollout_ref.rollout.top_k="20" "$@"\r
"""


@pytest.mark.parametrize("words", [PASTED.split(), PASTED.split("\n"), [PASTED]], ids=["words", "lines", "whole"])
def test_a_pasted_launch_is_read_however_the_shell_split_it(words):
    conversion = convert(words)
    assert [conversion.settings[key] for key in ("data.train", "data.val", "rollout.top_k")] == [
        ["a.parquet", "b c.parquet"],
        ["v", "w"],
        20,
    ]
    assert [note.key for note in conversion.notes if note.verdict in ("not needed", "refused")] == [
        "VLLM_USE_V1=1 python3",
        "-m verl.trainer.main_ppo",
        "\\",
        "--config-path config",
        "--config-name='ppo_trainer.yaml'",
        "$@",
    ]


def test_interpolation_reads_later_words_old_names_and_defaults():
    settings = convert(
        [
            "trainer.default_local_dir=out/${trainer.project_name}/${custom_reward_function.name}",
            "data.max_prompt_length=${data.max_response_length}",
            "data.max_response_length=77",
            "reward.custom_reward_function.name=f",
        ]
    ).settings
    assert (settings["run_dir"], settings["data.max_prompt_tokens"]) == ("out/verl_examples/f", 77)


@pytest.mark.parametrize(
    ("word", "named"),
    [
        ("data.train_files=[$HOME/a.parquet]", "$HOME"),
        ("trainer.logger=${LOGGER}", "${LOGGER}"),
        ("data.max_prompt_length=$((1024 * 2))", "$((1024 * 2))"),
        ("trainer.default_local_dir=out/$1", "$1"),
        ("trainer.default_local_dir=out/`date +%s`", "`date +%s`"),
        ("data.prompt_key=${oc.env:KEY}", "${oc.env:KEY}"),
        ("data.seed=${data.seed}", "itself"),
        ("data.seed=1,2", "sweep"),
        ("data.seed=True", "whole number"),
        ("data.seed=1.5", "whole number"),
        ("data.shuffle=no", "True or False"),
        ("actor_rollout_ref.actor.optim.lr=nan", "a number"),
        ("data.val_files=" + "[" * 2000, "nested"),
        ("${ARGS[@]}", "expanded"),
        ("launch.sh", "key=value"),
        ("--multirun", "option"),
        ("--config-name=mine", "overrides"),
        ("-m verl.trainer.sft_trainer", "trainers"),
    ],
    ids=lambda text: text[:40],
)
def test_a_word_that_cannot_be_read_is_refused(word, named):
    (reason,) = refused(word).values()
    assert named in reason


def test_an_open_quote_does_not_swallow_the_next_override():
    assert set(refused("data.prompt_key='a", "data.sed=1")) == {"data.prompt_key", "data.sed"}


KL = "actor_rollout_ref.actor.use_kl_loss=True"


@pytest.mark.parametrize(
    "text",
    [
        "data.prompt_key=question  # the column's name\r\ndata.val_files=[v,w]\r\n",
        f"data.val_files=[v,w] # {KL}\n#\n# {KL}\ndata.prompt_key=question",
        "data.prompt_key=question\ndata.val_files=[v,\n  # old,\n  w]",
        "data.prompt_key=question \\\n  data.val_files=[v, \\\n  w]",
        """data.prompt_key=question \\\n  data.val_files="['v', \\\n  'w']" """,
        "data.val_files=[v,w] \\\n  data.prompt_key=question $@\n",
        "'data.prompt_key=question'\n'data.val_files=[v,w]'",
        "\ufeffdata.prompt_key=question\ndata.val_files=[v,w]",
    ],
)
def test_comments_and_the_shells_own_words_are_no_part_of_a_value(text):
    assert convert([text]).yaml() == convert(["data.prompt_key=question", "data.val_files=[v,w]"]).yaml()


def test_backticks_in_a_sentence_are_text():
    assert convert(["data.prompt_key='the `question` column'"]).settings["data.prompt_key"] == ["the `question` column"]


def test_a_hash_in_quotes_is_text():
    text = """data.seed=1\ndata.prompt_key="a # b > c" # d"""
    assert convert([text]).settings["data.prompt_key"] == ["a # b > c"]


@pytest.mark.parametrize(
    ("words", "key", "named"),
    [
        (["#", KL], "#", '"$(cat FILE)"'),
        (["data.val_files=[v,", "#", "old,", "w]"], "data.val_files", "comment"),
        (["data.seed=1\ndata.prompt_key=question 2>&1"], "2>&1", "key=value"),
    ],
)
def test_what_may_be_a_comment_or_a_redirection_is_refused(words, key, named):
    assert named in refused(*words)[key]


def test_an_override_with_a_hash_joined_to_it_is_a_comment():
    assert convert([f"#{KL}", "data.seed=1"]).yaml() == convert(["data.seed=1"]).yaml()
