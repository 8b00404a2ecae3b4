"""Reading a guide's files and commands from its page."""

import re
from pathlib import Path

GUIDES = Path(__file__).parents[2] / "docs/guides"
_BLOCK = re.compile(r"(?:`(?P<name>[\w.]+)`:\n\n)?```(?P<language>\w*)\n(?P<text>.*?)```", re.DOTALL)


class Guide:
    """A block of `sh` has commands. Any other is a file, whose name ends the paragraph before it."""

    def __init__(self, name, replacing):
        page = (GUIDES / f"{name}.md").read_text()
        for old, new in replacing.items():
            assert old in page, f"{name}.md no longer has {old}"
            page = page.replace(old, new)
        self.files, self.installs, self.commands = {}, [], []
        for block in _BLOCK.finditer(page):
            if block["language"] == "sh":
                for command in block["text"].replace("\\\n", "").splitlines():
                    (self.installs if command.startswith("pip ") else self.commands).append(command)
            else:
                assert block["name"], f"{name}.md does not say where to save {block['text']}"
                self.files[block["name"]] = block["text"]

    def script(self, adding):
        """Each pair of `adding` is a text, and the words to add to each command that contains it."""
        lines = [[command, *(words for text, words in adding if text in command)] for command in self.commands]
        return "\n".join(map(" ".join, lines))
