"""Finding the program in a response, whose fences are often not where Markdown wants them."""

import ast
import re
import textwrap
import warnings

_FENCE = re.compile(r"([ \t]*)(`{3,})[ \t]*([^`\s]*)[^`]*")
_FENCE_AFTER_TEXT = re.compile(r"(?<!`)(`{3,})([\w+#]*)\s*$")
_PYTHON = ("python", "python3", "py", "py3")
_STATEMENTS = (ast.FunctionDef, ast.ClassDef, ast.Assign, ast.Return, ast.Import, ast.ImportFrom)


def program_in(said: str) -> str:
    """Return the last fenced block of Python, or else the last with no language. Text with no fence is the program."""
    blocks: dict[str, str] = {}
    fence, language, indented, after_text = "```" if _starts_in_code(said) else "", "python", False, False
    lines: list[str] = []

    def keep() -> None:
        if (text := "\n".join(lines)).strip():
            blocks["python" if language.lower() in _PYTHON else language] = textwrap.dedent(text) if indented else text

    for line in said.split("\n"):
        opening = _FENCE.fullmatch(line)
        if opening and (not fence or (after_text and opening[3].lower() in _PYTHON)):  # that text only spoke of one
            fence, language, indented, after_text, lines = opening[2], opening[3], bool(opening[1]), False, []
        elif not fence:
            if line.count("```") == 1 and (opening := _FENCE_AFTER_TEXT.search(line)):
                fence, language, indented, after_text, lines = opening[1], opening[2], True, True, []
        elif (last := _before_closing(line, fence)) is None:
            lines.append(line)
        else:
            lines += [last] if last.strip() else []
            keep()
            fence = ""
    if fence:  # a stop string or the length limit may have taken the last one
        keep()
    if blocks:
        return blocks.get("python") or blocks.get("", "")
    if said.rstrip().endswith("</answer>"):
        said = said.rstrip().removesuffix("</answer>").rpartition("<answer>")[2]
    return said.rstrip().removesuffix("```")


def _before_closing(line: str, fence: str) -> str | None:
    """Return the code on a line that closes the block, or None if it does not."""
    before, found, after = line.partition(fence)
    after = after.lstrip("`")
    ends_line = after.strip() in ("", "</answer>") and not before.lstrip().startswith("#")
    return before if found and (ends_line or (not before.strip() and after.startswith((" ", "<")))) else None


def _starts_in_code(said: str) -> bool:
    """Whether the prompt opened a fence: the first has no language and no partner, and what it follows is code."""
    before, _, after = said.partition("```")
    if len(re.findall("`{3,}", said)) % 2 == 0 or after[:1].isalnum():
        return False
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = ast.walk(ast.parse(textwrap.dedent(before)))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return any(isinstance(node, _STATEMENTS) or getattr(node, "id", "") == "print" for node in nodes)
