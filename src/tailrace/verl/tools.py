"""The functions that the model may call, and the limits on its turns."""

import ast
from pathlib import Path

from tailrace.verl.keys import TURNS
from tailrace.verl.launch import Launch

_FILE = f"{TURNS}.function_tool_path"
_DECORATOR = "function_tool"


def map_tools(launch: Launch) -> None:
    if not launch[_FILE]:
        launch.skip(f"{_FILE} names no tools; see docs/tools.md", _FILE, f"{TURNS}.max_*")
        return
    try:
        names = _tool_names(launch[_FILE])
    except ValueError as error:
        launch.refuse(_FILE, str(error))
        return
    remark = (
        "every row gets them, whatever its agent_name, and a result carries no reward. Up to 16 calls of a turn are "
        "made, where verl by default makes only the first. Unless verl is installed, "
        f"remove @{_DECORATOR} and its import from the file"
    )
    launch.put("tools.functions", [f"{launch[_FILE]}:{name}" for name in names], _FILE, remark=remark)

    own, replies = f"{TURNS}.max_assistant_turns", f"{TURNS}.max_user_turns"
    most = launch[own] or launch["data.max_response_length"]  # a turn has at least one token
    if launch[replies]:
        most = min(most, launch[replies] + 1)
    launch.put("tools.max_turns", most, own, replies)
    length = f"{TURNS}.max_tool_response_length"
    launch.copy("tools.max_output_tokens", length, "it counts tokens, where verl counts characters")
    launch.skip("up to 16 calls of a turn are made", f"{TURNS}.max_parallel_calls")


def _tool_names(file: str) -> list[str]:
    """List the functions that a file marks as tools, without running it. Raises ValueError with the reason."""
    try:
        module = ast.parse(Path(file).expanduser().read_bytes())
    except OSError as error:
        raise ValueError(f"it is read for the names of its tools, and cannot be: {error.strerror}") from None
    except (SyntaxError, ValueError, RuntimeError) as error:
        raise ValueError(f"it cannot be read as Python: {error}") from None
    names = []
    for function in module.body:
        if not isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef):
            continue
        for decorator in function.decorator_list:
            called, _, arguments = ast.unparse(decorator).partition("(")
            if called.rpartition(".")[2] != _DECORATOR:
                continue
            if arguments not in ("", ")", f"{function.name!r})", f"name={function.name!r})"):
                raise ValueError(
                    f"{function.name} is given another name or a schema, and a tool here has its function's own"
                )
            names.append(function.name)
    if not names:
        raise ValueError(f"it has no function marked with @{_DECORATOR} at its top level")
    return names
