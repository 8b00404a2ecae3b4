"""The manual is true: its examples run, its links lead somewhere, and it lists the public interface."""

import contextlib
import importlib
import json
import re
import runpy
import shlex
import signal
import tomllib
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from packaging.specifiers import SpecifierSet
from typer.main import get_command
from typer.testing import CliRunner

import tailrace
from tailrace import rewards
from tailrace.cli import app
from tailrace.config import Reader, describe, load_settings
from tailrace.config.conflicts import training_conflicts
from tailrace.queue.settings import Settings as QueueSettings
from tailrace.rewards.builtin import SCORERS
from tailrace.run.fleet.local import LocalLauncher
from tailrace.tools import ToolPool
from tests.run.harness import REWARDS

ROOT = Path(__file__).parents[1]
PAGES = {page.stem: page for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")]}
PAGES |= {f"guides/{page.stem}": page for page in ROOT.glob("docs/guides/*.md")}  # tests/guides/ runs their commands
MODELS = "HuggingFaceTB/SmolLM2-135M-Instruct", "Qwen/Qwen2.5-0.5B-Instruct"
TEACHERS = "HuggingFaceTB/SmolLM2-360M-Instruct", "models/maths", "models/coder"
BRIEF = ["train.steps=1", "train.groups_per_step=4", "rollout.group_size=4", "rollout.max_response_tokens=8"]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(), re.DOTALL)


def commands(page):
    """Each `tailrace` command of a page, as the words after that one, and the file that its output goes to."""
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        command, _, output = line.partition(" > ")
        if "tailrace" in (words := shlex.split(command, comments=True)):
            yield words[words.index("tailrace") + 1 :], output


def follow(page):
    """With short steps. What runs until Ctrl-C is tested with the report."""
    for words, output in commands(page):
        if "--serve" not in words:
            done = CliRunner().invoke(app, [*words, *BRIEF * (words[0] == "train")], catch_exceptions=False)
            assert done.exit_code == 0, (words, done.stderr)
            if output:
                Path(output).write_text(done.stdout)


def last_step(run_dir):
    return json.loads(Path(run_dir, "metrics.jsonl").read_text().splitlines()[-1])


@pytest.fixture(scope="module")
def room(tmp_path_factory):
    """A folder, and a launcher whose workers start there. Sharing it spares each run the import of torch."""
    with contextlib.chdir(folder := tmp_path_factory.mktemp("room")):
        launcher = LocalLauncher("cpu")
    with launcher:
        yield folder, launcher


@pytest.fixture
def desk(room, tmp_path, tiny_model, monkeypatch):
    """A working directory with the files that the examples take for granted. Every model is a tiny one."""
    folder, launcher = room
    monkeypatch.chdir(folder)
    monkeypatch.setattr("tailrace.api._launcher", lambda _: contextlib.nullcontext(launcher))
    for name in (*MODELS, *TEACHERS):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).symlink_to(tiny_model("llama", name in TEACHERS))
    Path("recipes").symlink_to(ROOT / "recipes")
    Path("reward.py").write_text(f"{REWARDS}\nscore = varied")
    rows = [{"prompt": f"say {n}", "answer": str(n)} for n in range(8)]
    for name in ("prompts", "held_out"):
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        Path(f"{name}.csv").write_text("prompt,answer\n" + "".join(f"{r['prompt']},{r['answer']}\n" for r in rows))
    Path("gsm8k").mkdir()
    for name in ("train", "test"):
        table = pa.Table.from_pylist([{**row, "data_source": "openai/gsm8k"} for row in rows])
        pq.write_table(table, f"gsm8k/{name}.parquet")
    Path("run.yaml").write_text(*blocks("runs", "yaml"))
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)
    for left in list(folder.iterdir()):
        left.rename(tmp_path / left.name)


def test_the_readme(desk):
    Path("reward.py").write_text(*blocks("README", "python"))
    Path("prompts.csv").write_text(*blocks("README", "csv"))
    follow("README")
    assert Path("runs/first/model/config.json").exists()
    assert Path("runs/first/report.html").exists()


def test_runs(desk):
    follow("runs")
    exec(*blocks("runs", "python"), names := {})
    assert names["lines"][-1]["step"] == 20
    assert names["scores"]["val/score"] == pytest.approx(names["lines"][-1]["val/score"])


def test_chaining(desk):
    follow("chaining")
    assert json.loads(Path("runs/second/lineage.json").read_text())["model"]["step"] == 1
    assert json.loads(Path("best-model/config.json").read_text())["dtype"] == "bfloat16"
    assert tailrace.compare("best.jsonl", "second.jsonl")["prompts"] == 8


def test_data_and_rewards(desk):
    Path("data.yaml").write_text(*blocks("data", "yaml"))
    Path("more.jsonl").write_text(*blocks("data", "json"))
    Path("reward.py").write_text("\n".join(blocks("rewards", "python")))
    reward = {"function": ["reward.py", "reward.py:brevity"], "weights": [1, 0]}
    line = tailrace.train("data.yaml", *BRIEF, "train.groups_per_step=10", reward=reward)[-1]
    assert line["reward/mean"] == pytest.approx(line["reward/acc"] - line["response_length/truncated"] / 2)
    assert 0 <= line["reward/brevity"] <= 1


def test_algorithms(desk):
    follow("algorithms")
    assert "reward/overlong" in last_step("runs/dapo")
    assert "kl" in last_step("runs/gspo")
    Path("own.py").write_text(*blocks("algorithms", "python"))
    own = {"advantage": "own.py:rank", "loss": "own.py:squared_gap"}
    assert tailrace.train("run.yaml", *BRIEF, algorithm=own)[-1]["loss"] > 0


def test_distillation(desk):
    follow("distillation")
    assert last_step("runs/student")["distill/kl"] > 0
    Path("teachers.yaml").write_text(*blocks("distillation", "yaml"))
    assert tailrace.train("teachers.yaml", *BRIEF, data="gsm8k/train.parquet", run_dir="many")[-1]["distill/kl"] > 0


def test_tools(desk):
    for name, code in zip(("cities.py", "game.py", "shop.py"), blocks("tools", "python"), strict=True):
        Path(name).write_text(code)
    follow("tools")
    assert "tools/calls" in last_step("runs/tools")
    words = [*BRIEF, "rollout.max_response_tokens=200", "tools.environment=game.py:Guess"]
    assert tailrace.train(*words, data="prompts.csv", run_dir="game")[-1]["turns/mean"] > 1
    with ToolPool(load_settings("tools.environment=shop.py:Shop").tools) as pool:
        assert pool.offer.environment_tools == {"add", "pay"} and pool.offer.has_get_reward
    for text in blocks("tools", "yaml"):
        Path("servers.yaml").write_text(text)
        assert not training_conflicts(load_settings("servers.yaml", "data=prompts.csv"))


def test_verl(desk):
    follow("verl")
    assert last_step("runs/trial")["step"] == last_step(load_settings("run.yaml").run_dir)["step"] == 1


def test_trl(desk):
    exec(*blocks("trl", "python"), names := {})
    assert [line["step"] for line in names["lines"] if line["reward/mean"] < 0] == [1, 2]
    assert Path("runs/animals/model/config.json").exists()


def test_observing(desk, need, monkeypatch, request):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    need("tensorboard")
    request.addfinalizer(need("wandb").teardown)
    for name in ("first", "second"):
        tailrace.train("run.yaml", *BRIEF, run_dir=f"runs/{name}")
    follow("observing")
    assert "first, second" in Path("both.html").read_text()
    assert {"tensorboard", "wandb"} <= {file.name for file in Path("runs/logged").iterdir()}


@pytest.mark.parametrize("page", ["queue", "collectives"])
def test_the_libraries(page):
    first, *rest = blocks(page, "python")
    for example in (first, *rest):
        exec(example, {})


@pytest.mark.parametrize(
    "page", ["clusters", "vllm", "failures", "devices", "queue-operations", "benchmarks", "supervised"]
)
def test_commands_that_have_tests_of_their_own_are_spelt_right(page, desk):
    """They need a cluster, another environment or a live run, or take long."""
    found = list(commands(page))
    assert found
    for words, _ in found:
        command = get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        given = command.make_context(command.name, words).params
        if command.name == "train":
            assert not training_conflicts(load_settings(*given["words"]))
        elif command.name == "serve":
            Reader(QueueSettings).load(*given["words"])


def test_the_manual_has_the_projects_pythons_and_extras():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    oldest, *_, newest = SpecifierSet(project["requires-python"]).filter(f"3.{minor}" for minor in range(30))
    for page in ("README", "install"):
        assert f"Python {oldest} to {newest}" in PAGES[page].read_text()
    table = PAGES["install"].read_text().partition("## Extras")[2].partition("\n## ")[0]
    assert set(re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE)) == project["optional-dependencies"].keys()


def test_the_settings_page_is_current():
    assert PAGES["settings"].read_text() == runpy.run_path(str(ROOT / "docs/settings.py"))["page"]()


def test_the_public_interface_is_what_the_manual_lists():
    text, listed = PAGES["stability"].read_text(), {}
    for module, names in re.findall(r"^\| (?:\[`(\S+)`\]\S+ )?\| (`.*) \|$", text, re.MULTILINE):
        listed.setdefault(module or [*listed][-1], []).extend(re.findall(r"`(\w+)`", names))
    assert [*listed] == ["tailrace", "tailrace.rewards", "tailrace.comm", "tailrace.queue"]
    assert {name: getattr(rewards, name) for name in listed.pop("tailrace.rewards")} == SCORERS
    for module, names in listed.items():
        assert sorted(names) == sorted(importlib.import_module(module).__all__)
    top = dict(get_command(app).commands)
    names = {f"queue {name}" for name in top.pop("queue").commands} | top.keys()
    assert set(re.findall(r"`([a-z -]+)`", re.search(r"- The commands.*?\n- ", text, re.DOTALL)[0])) == names


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / path if path else PAGES[page]
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings}
    assert page == "README" or f"({PAGES[page].relative_to(ROOT)})" in PAGES["README"].read_text()


def test_the_source_points_to_pages_that_exist():
    named = {name for file in ROOT.glob("src/**/*.py") for name in re.findall(r"docs/(\S+)\.md", file.read_text())}
    assert "stability" in named and named <= PAGES.keys()


def test_the_settings_that_the_pages_name_exist():
    """The pages that compare Tailrace with other programs also name the settings of those."""
    keys = {key for key, _ in describe()}
    sections = "|".join({key.partition(".")[0] for key in keys if "." in key})
    text = "".join(page.read_text() for name, page in PAGES.items() if name not in ("verl", "trl", "benchmarks"))
    named = set(re.findall(rf"`((?:{sections})(?:\.[a-z_]+)+)[`=:]", text))
    settings = {name for name in named if not re.search(r"\.(py|yaml|jsonl?|csv|parquet|safetensors|replaced)$", name)}
    # A name may also be a section, or an entry of a setting that is a mapping.
    known = {
        name for name in settings for key in keys if f"{key}.".startswith(f"{name}.") or name.startswith(f"{key}.")
    }
    assert len(settings) > 100 and settings == known


def test_the_demo_holds_out_what_it_says():
    def sums(rows):
        return {(*re.findall(r"\d+", row["prompt"]), row["answer"]) for row in rows}

    train, held_out = runpy.run_path(str(ROOT / "recipes/demo.py"))["problems"]()
    assert len(sums(held_out)) == len(held_out) == 100
    assert not sums(train) & sums(held_out)
