"""What an environment is sent and what the model is shown, with an engine that writes what it is told to."""

import json
from collections import deque
from queue import SimpleQueue

import pytest

from tailrace.config import load_settings
from tailrace.data.template import Template
from tailrace.engine.interface import Request
from tailrace.group import Prompt
from tailrace.run.workers.episodes import Episodes
from tests import tiny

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
    """It stands in for the engine of one episode."""

    busy = False

    def __init__(self, folder, messages, options):
        (file := folder / "own.py").write_text(CODE)
        words = [f"tools.environment={file}:Echo", f"tools.functions=[{file}:add]", "tools.max_turns=9"]
        settings = load_settings(*words, f"data.template_options={json.dumps(options)}")
        self.tokenizer, self.turns, self.events = tiny.byte_tokenizer(), deque(), SimpleQueue()
        self.episodes = Episodes(settings, self, self.tokenizer, STOPS, self.events.put)
        tokens = Template(self.tokenizer, None, options).render(messages, None)
        self.prompt = Prompt(0, tokens, "", "default", str(folder / "closed"), {}, messages)
        self.episodes.begin(Request(0, tokens, 1, 999), self.prompt)
        self.events.get(timeout=120)()

    def add(self, request):
        self.request, (self.response,) = request, request.new_responses()

    def reply(self, request_id, index, tokens):
        self.replied = tokens and self.tokenizer.decode(tokens)
        self.response.goes_on_after(tokens, 999)

    def say(self, text):
        for token in [*self.tokenizer.encode(text), 2]:
            self.response.write(token, 0.0, 0, STOPS)
        self.turns.append((self.request, 0, self.response))
        self.episodes.advance()
        self.events.get(timeout=120)()
        return self.replied

    def action(self, text):
        return json.loads(self.say(text).partition("user\n")[2].partition("<|im_end|>")[0])


@pytest.fixture
def play(tmp_path, request):
    def play(*later, **options):
        game = Game(tmp_path, [QUESTION, *later], options)
        request.addfinalizer(lambda: game.episodes.close(60))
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
    shown = game.tokenizer.decode(game.request.prompt)
    assert shown.endswith("Guess.\n\nFrom 1 to 9.<|im_end|>\n<|im_start|>assistant\nI guess")
    assert [game.action(" 7"), game.action("8")] == ["I guess 7", "8"]


def test_an_action_that_takes_the_environment_down_is_marked(play):
    game = play()
    assert game.say("crash") is None
    (episode,) = game.episodes.finish(game.request, [game.response])
    assert (episode.problem, episode.provoked) == ("error", True)


def test_closing_closes_an_unfinished_episode_which_then_gets_no_false_failure(play, tmp_path):
    game = play()
    game.episodes.close(60)
    assert (tmp_path / "closed").exists()
    (tmp_path / "closed").unlink()
    game.episodes.begin(Request(1, game.prompt.tokens, 1, 999), game.prompt)
    game.episodes.close(60)
    assert game.events.empty() and not (tmp_path / "closed").exists()
