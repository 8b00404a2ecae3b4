"""What an environment is sent and what the model is shown, with an engine that writes what it is told to."""

import json
from queue import SimpleQueue

import pytest

from tailrace.config import load_settings
from tailrace.data.template import Template
from tailrace.engine.interface import Request
from tailrace.group import Prompt
from tailrace.rollout.chat import Chat
from tailrace.rollout.driver import Driver
from tailrace.rollout.environment import EnvironmentSource
from tailrace.rollout.text import fill_in_text
from tests import tiny
from tests.rollout.scripted import ScriptedEngine

STOPS = {0, 2}
QUESTION = {"role": "user", "content": "Guess."}
CODE = """
import json, os, pathlib

class Echo:
    def reset(self, ground_truth):
        self.closed = pathlib.Path(ground_truth)
        return "From 1 to 9."
    def step(self, action):
        if action == "crash":
            os._exit(1)
        return json.dumps(action), 0, False
    def close(self):
        self.closed.touch()

def add(a: int):
    return a + 1
"""


class Game:
    """One episode, which the test plays."""

    def __init__(self, folder, messages, stop, max_tokens, options):
        (file := folder / "own.py").write_text(CODE)
        settings = load_settings(f"tools.environment={file}:Echo", f"tools.functions=[{file}:add]", "tools.max_turns=9")
        self.tokenizer, self.engine, self.events = tiny.byte_tokenizer(), ScriptedEngine(), SimpleQueue()
        self.tokenizer.add_tokens([">\n"] if stop or "chat_template" in options else [])
        self.chat = Chat(self.tokenizer, Template(self.tokenizer, None, options), STOPS, stop)
        request = Request([], max_tokens, stop_tokens=STOPS, stop_strings=self.chat.stop_strings)
        source = EnvironmentSource(request, 1, self.chat, settings)
        self.driver = Driver(self.engine, source, self.events.put, lockstep=True)
        tokens = self.chat.template.render(messages, None)
        self.prompt, self.group = Prompt(0, tokens, "", "default", str(folder / "closed"), {}, messages), None
        self.driver.add(0, self.prompt, "seed")
        self._wait()

    def _wait(self):
        self.events.get(timeout=120)()
        self._step()

    def _step(self):
        for _, group in self.driver.step():
            fill_in_text(group, self.chat)
            self.group = group

    def say(self, text):
        """Return what the model reads after its turn, or None if the episode is over."""
        self.engine.script = [*self.tokenizer.encode(text), 2]
        self._step()
        self.engine.script = []
        if not self.group:
            self._wait()
        if self.group:
            return None
        earlier, request = self.engine.requests[-2:]
        return self.tokenizer.decode(request.tokens[len(earlier.tokens) + request.drawn - earlier.drawn :])

    def action(self, text):
        return json.loads(self.say(text).partition("user\n")[2].partition("<|im_end|>")[0])


@pytest.fixture
def play(tmp_path, request):
    def play(*later, stop=(), max_tokens=999, **options):
        game = Game(tmp_path, [QUESTION, *later], stop, max_tokens, options)
        request.addfinalizer(lambda: game.driver.close(60))
        return game

    return play


CALL = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'


def test_nothing_inside_thoughts_is_an_action_or_a_call(play):
    game = play()
    assert game.action(f"<think>3? {CALL}</think>7") == "7"
    assert game.action(f"<think>3? {CALL}") == ""
    assert "<tool_response>\n2\n" in game.say(f"<think>Hm.</think>{CALL}")


def test_thoughts_that_the_template_opens_count_in_every_turn(play):
    game = play(think=True)
    assert [game.action(text) for text in ("3?", "4?</think>5", CALL)] == ["", "5", ""]


def test_the_first_turn_begins_with_the_message_that_it_continues(play):
    game = play({"role": "assistant", "content": "I guess"}, continue_final_message=True)
    shown = game.tokenizer.decode(game.engine.requests[0].tokens)
    assert shown.endswith("Guess.\n\nFrom 1 to 9.<|im_end|>\n<|im_start|>assistant\nI guess")
    assert [game.action(" 7"), game.action("8")] == ["I guess 7", "8"]


def test_a_later_turn_follows_the_last_with_its_draws_and_replies_are_in_no_loss(play):
    game = play(max_tokens=60)
    reply = game.say("12")
    assert game.say("x" * 99) is None
    second, reply_length = game.engine.requests[1], len(game.tokenizer.encode(reply))
    assert (second.follows, second.seed, second.drawn, second.max_tokens) == (0, "seed/0", 3, 57 - reply_length)
    shape = [(len(segment.tokens), segment.parent, segment.response) for segment in game.group.segments[1:]]
    assert shape == [(3, 0, 0), (reply_length, 1, None), (57 - reply_length, 2, 0)]
    (response,) = game.group.responses
    assert (response.length, response.truncated) == (60, True)
    assert response.episode.turns == ["12", "x" * (57 - reply_length)] and not game.engine.held
    assert response.transcript.prompt == [{"role": "user", "content": "Guess.\n\nFrom 1 to 9."}]
    told = [(message["role"], message["content"]) for message in response.transcript.completion]
    assert told == [("assistant", "12"), ("user", '"12"'), ("assistant", response.episode.turns[1])]


def test_every_turn_of_the_last_episode_is_greedy_for_remax(tmp_path, request):
    (file := tmp_path / "own.py").write_text(CODE)
    settings, tokenizer = load_settings(f"tools.environment={file}:Echo", "tools.max_turns=2"), tiny.byte_tokenizer()
    chat, engine, events = Chat(tokenizer, Template(tokenizer, None, {}), STOPS, ()), ScriptedEngine(), SimpleQueue()
    source = EnvironmentSource(Request([], 999, stop_tokens=STOPS), 1, chat, settings, with_greedy=True)
    driver, engine.script = Driver(engine, source, events.put, lockstep=True), [*tokenizer.encode("7"), 2]
    request.addfinalizer(lambda: driver.close(60))
    tokens = chat.template.render([QUESTION], None)
    driver.add(0, Prompt(0, tokens, "", "default", str(tmp_path / "closed"), {}, [QUESTION]), "seed")
    while not (finished := driver.step()):
        if not driver.busy:
            events.get(timeout=120)()
    assert [response.greedy for response in finished[0][1].responses] == [False, True]
    asked = sorted((each.seed, each.sampling.temperature) for each in engine.requests)
    assert asked == [("seed/0", 1), ("seed/0", 1), ("seed/1", 0), ("seed/1", 0)]


def test_a_reply_that_leaves_no_room_cuts_the_response_off(play):
    game = play(max_tokens=20)
    assert game.say("12") is None
    assert [(response.text, response.truncated) for response in game.group.responses] == [("12", True)]


def test_a_stop_string_ends_the_turn_which_the_template_then_closes(play):
    game = play(stop=["</a>"])
    assert game.say("7</a>\nmore") == '<|im_end|>\n<|im_start|>user\n"7</a>"<|im_end|>\n<|im_start|>assistant\n'


@pytest.mark.parametrize(("ending", "rest"), [("<|end|>", "\n"), ("<|end|>\n", "")])
def test_an_end_of_turn_in_several_tokens_stops_and_is_neither_said_nor_written_twice(play, ending, rest):
    game = play(chat_template=tiny.CHATML.replace("<|im_end|>", "<|end|>").replace("<|im_start|>", "#"))
    assert game.say(f"7{ending}") == f'{rest}#user\n"7"<|end|>\n#assistant\n'
    assert game.say(f"crash{ending}") is None
    (response,) = game.group.responses
    assert response.text.endswith("\ncrash") and response.episode.turns == ["7", "crash"] and not response.truncated


def test_an_action_that_takes_the_environment_down_is_marked(play):
    game = play()
    assert game.say("crash") is None
    episode = game.group.responses[0].episode
    assert (episode.problem, episode.provoked) == ("error", True)


def test_closing_closes_an_unfinished_episode_which_then_gets_no_false_failure(play, tmp_path):
    game = play()
    game.driver.close(60)
    assert (tmp_path / "closed").exists()
    (tmp_path / "closed").unlink()
    game.driver.add(1, game.prompt, "seed")
    game.driver.close(60)
    assert game.events.empty() and not (tmp_path / "closed").exists()
