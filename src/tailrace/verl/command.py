"""The words of a pasted launch, sorted into overrides and everything around them."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tailrace.verl.grammar import QUOTED, Unfinished, parse_value
from tailrace.verl.notes import Note, Verdict

_KEY = r"[A-Za-z_][\w./@-]*"
_OVERRIDE = re.compile(rf"(~|\+{{0,2}})({_KEY})=(.*)", re.DOTALL)
_MODULES = r"verl\.trainer\.main_ppo(_v0|_sync)?|.*\.(fully_async_main|main_dapo|one_step_off_policy\.main_ppo)"
_CONFIGS = r"((fully_async_|one_step_off_)?ppo|dapo)(_megatron|_fsdp)?_trainer(\.yaml)?"
_SHELL = {
    r"\\": "a line continuation",
    r"\$@|\$\{@\}": "the script's own arguments; if it is given any, add them here",
    r"#.*=.*": "a comment",
    r"[A-Z][A-Z0-9_]*=.*": "a shell variable; set it for `tailrace train` if it still applies",
    r"python[\d.]*": "`tailrace train` starts the run",
}
_OPEN_COMMENT = 'the shell has split the lines, so where this comment ends is not known; pass them as "$(cat FILE)"'


@dataclass
class Command:
    values: dict[str, Any] = field(default_factory=dict)
    """By dotted key, with dictionaries spread out. A value that cannot be read is its ValueError."""
    programs: list[str] = field(default_factory=list)
    """The module and the configuration's name, which tell which of verl's trainers is meant."""
    notes: dict[str, Note] = field(default_factory=dict)

    def note(self, verdict: Verdict, word: str, text: str) -> None:
        self.notes[word] = Note(verdict, word, text)

    def set(self, key: str, value: Any) -> None:
        if isinstance(value, dict) and value:
            for name, item in value.items():
                self.set(f"{key}.{name}", item)
            return
        if value != {}:  # Hydra merges a dictionary into what is there
            self._drop(key, f"a later override replaces all of {key}")
        self.notes.pop(key, None)
        self.values[key] = value

    def remove(self, key: str) -> None:
        self._drop(key, f"~{key} removes it, so verl's default applies")
        self.values.pop(key, None)
        self.note(Verdict.NOT_NEEDED, key, "~ removes it, so verl's default applies")

    def _drop(self, section: str, reason: str) -> None:
        for key in [key for key in self.values if key.startswith(f"{section}.")]:
            del self.values[key]
            self.note(Verdict.NOT_NEEDED, key, reason)


def read_command(arguments: Iterable[str]) -> Command:
    command = Command()
    words = deque(word for argument in arguments for word in _split(_without_comments(argument)))
    # What comes before `-m`, such as `ray job submit --no-wait python3`, only starts verl.
    before = list(words)[: words.index("-m")] if "-m" in words else []
    if before and not any(re.match(r"[+~]*[a-z_]+\.[\w.]+=", word) for word in before):
        command.note(Verdict.NOT_NEEDED, " ".join(words.popleft() for _ in before), "`tailrace train` starts the run")
    while words:
        word = words.popleft()
        if reason := next((reason for form, reason in _SHELL.items() if re.fullmatch(form, word)), None):
            command.note(Verdict.NOT_NEEDED, word, reason)
        elif word.startswith("#"):  # what follows may be an override that was commented out
            command.note(Verdict.REFUSED, word, _OPEN_COMMENT)
        elif word.startswith("-"):
            _option(command, word, words)
        elif removed := re.match(rf"~({_KEY})(=|$)", word):
            command.remove(removed[1])
        elif override := _OVERRIDE.fullmatch(word):
            command.set(override[2], _value(override[3], words))
        else:
            reason = "the shell has not expanded it" if "$" in word else "an override is written key=value"
            command.note(Verdict.REFUSED, word, reason)
    return command


def _without_comments(argument: str) -> str:
    """Remove the comments whose ends are known. An argument of one word may be only the start of one."""
    text = argument.removeprefix("\N{BYTE ORDER MARK}")
    if len(text.split()) == 1:
        return text
    return re.sub(rf"(?s:({QUOTED}))|(?<!\S)#.*", r"\1", text)


def _split(argument: str) -> Iterator[str]:
    """One word, unless it is several lines or overrides that the shell passed on together."""
    word = argument.strip()
    if len(word) > 1 and word[0] == word[-1] in "'\"" and "\n" not in word:  # lines have quotes of their own
        word = word[1:-1]
    if word.endswith("\\") and word != "\\":
        yield from (*_split(word[:-1]), "\\")
    elif len(word.split()) == 1 or _is_override(word):
        yield word
    else:
        for part in word.split("\n") if "\n" in word else word.split():
            yield from _split(part)


def _is_override(word: str) -> bool:
    if re.search(r"\s(\$\{?@|\d?[>|&])", re.sub(QUOTED, "", word)):  # a last line's `$@` or `2>&1 | tee` is no value
        return False
    override = _OVERRIDE.fullmatch(word)
    return override is not None and "." in override[2] and not isinstance(_value(override[3], deque()), ValueError)


def _value(text: str, words: deque[str]) -> Any:
    """`$(cat FILE)` splits `[a, b]` at the space, so an open value takes the next words, up to the next override."""
    while True:
        try:
            return parse_value(text)
        except ValueError as error:
            if not isinstance(error, Unfinished) or not words or re.match(r"[+~]*\w+\.[\w.]+=", words[0]):
                return error
            if (word := words.popleft()) != "\\":
                text += " " + word
        except RecursionError:
            return ValueError("its brackets are nested too deeply")


def _option(command: Command, word: str, words: deque[str]) -> None:
    flag, _, value = word.partition("=")
    if flag not in ("-m", "--config-name", "-cn", "--config-path", "-cp", "--config-dir", "-cd"):
        command.note(Verdict.REFUSED, word, "this option is not understood; give the launch's overrides")
        return
    if not value and words and "=" not in words[0]:
        value = words.popleft()
        word = f"{flag} {value}"
    value = value.strip("'\"")
    if flag not in ("-m", "--config-name", "-cn"):
        command.note(Verdict.NOT_NEEDED, word, "no file is read from there; verl's own defaults are assumed")
    elif re.fullmatch(_MODULES if flag == "-m" else _CONFIGS, value):
        command.programs.append(value)
        command.note(Verdict.NOT_NEEDED, word, "it only tells which of verl's trainers and defaults are meant")
    elif flag == "-m":
        command.note(Verdict.REFUSED, word, "only the PPO, DAPO, one-step-off and fully asynchronous trainers convert")
    else:
        command.note(Verdict.REFUSED, word, "the settings in that file are not known here; give them as overrides")
