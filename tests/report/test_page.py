import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tailrace.group import Entry, Episode, Group, Prompt, Response
from tailrace.rundir.samples import Sample
from tests import browser, vision
from tests.report import logs

MARKUP = "</script><img src=x onerror=\"document.title='ran'\"><!-- <a href='x'>&amp; {{ 1 }} %{x}"


@pytest.fixture(scope="module")
def chromium(need, request):
    need("playwright")
    if not browser.PROGRAM:
        (pytest.fail if request.config.getoption("--all-backends") else pytest.skip)("chromium is not installed")
    with browser.chromium() as opened:
        yield opened


@pytest.fixture
def page(chromium):
    """Tall, so that every chart is in view. No script may fail, and the page's policy may have nothing to refuse."""
    page, errors = chromium.new_page(viewport={"width": 1400, "height": 3000}), []
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("console", lambda said: errors.extend([said.text] * (said.type == "error" and "net::" not in said.text)))
    yield page
    page.close()
    assert not errors


@pytest.fixture
def show(page, report):
    def show(*words):
        result = report(*words)
        assert result.exit_code == 0, result.output
        asked = []
        page.on("request", lambda request: asked.append(request.url))
        page.goto(url := Path(result.stdout.strip()).as_uri())
        page.wait_for_function(browser.DRAWN)
        assert asked == [url]

    return show


def traces(page, title):
    chart = page.locator(".card", has=page.get_by_role("heading", name=title, exact=True)).locator(".chart")
    chart.locator(".main-svg").first.wait_for()
    return chart.evaluate("(chart) => chart.data.map(({ name, x, y }) => ({ name, x, y }))")


def table(page, name):
    head, *rows = (row.locator("th, td").all_text_contents() for row in page.locator(f"#{name} tr").all())
    return [dict(zip(head, row, strict=True)) for row in rows]


def test_a_real_run_is_followed_through_a_death_and_then_reported(run, page, show):
    pace = run.hold("pace")
    process = run.start(run.reward("paced"), run.validating, "train.steps=16", "algorithm.kl_coef=0.01")
    run.advance(2)
    command = [sys.executable, "-m", "tailrace", "report", run.dir, "--serve"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            os.kill(process.pid, signal.SIGSTOP)  # however long the page takes to open, the run is still going then
            page.goto(server.stdout.readline().strip())
            assert table(page, "runs")[0]["State"].startswith("running to step 16, waiting for ")
            os.kill(run.pid("rollout"), signal.SIGKILL)
            os.kill(process.pid, signal.SIGCONT)
            page.get_by_text("was killed by SIGKILL").wait_for()
            pace.unlink()
            output = run.end(process, 0)
            page.get_by_text("finished", exact=True).wait_for()
            page.select_option("#sheet", "val-000016")
            page.get_by_text("val row 3").wait_for()
        finally:
            server.terminate()
    page.get_by_text("The server has stopped.").wait_for()

    show(run.dir)
    steps = run.steps()
    assert {key: table(page, "runs")[0][key] for key in ("Run", "Steps", "Deaths")} == {
        "Run": "run",
        "Steps": "16",
        "Deaths": "1",
    }
    assert page.locator("#findings li").first.text_content() in output
    panels = {
        "Reward": "reward/mean",
        "Answer length, in tokens": "response_length/mean",
        "Entropy": "entropy",
        "KL": "kl",
        "Tokens clipped": "clip_fraction",
        "Log-probability gap": "logprob_gap",
        "Staleness, in versions": "staleness/mean",
        "Queue depth, in groups": "queue/unfinished",
    }
    for title, key in panels.items():
        assert traces(page, title)[0]["y"] == pytest.approx([line[key] for line in steps], rel=1e-4)
    assert traces(page, "Validation")[0]["x"] == [0, 16]

    drawn = page.evaluate("Object.fromEntries(document.getElementById('timeline').data.map((t) => [t.name, t.y]))")
    lanes = page.locator("#timeline .ytick").all_text_contents()
    assert {"generating", "scoring", "training", "syncing", "idle", "dead"} <= drawn.keys()
    assert {lanes[round(place)] for place in drawn["dead"] + drawn["death"] if place is not None} == {"rollout 0"}
    assert {lanes[round(place)] for place in drawn["training"] if place is not None} == {"trainer 0"}
    assert [table(page, "outcomes")[0][key] for key in ("all", "trained", "stale")] == ["32", "32", "0"]

    group = run.lines("samples/step-000016")[0]
    prompt, truth, *responses = page.locator(".group").first.locator(".text").all_text_contents()
    assert (prompt, truth, responses) == (
        group["prompt"],
        str(group["ground_truth"]),
        [a["text"] for a in group["answers"]],
    )
    titles = page.locator(".group .text span").evaluate_all("(spans) => spans.map((span) => span.title)")
    assert titles == [f"version {version}" for response in group["answers"] for version, _ in response["spans"]]


def test_runs_are_compared(tmp_path, page, show):
    for name, reward, rate in (("a/run", 0.25, "1e-5"), ("b/run", 0.75, "2e-5")):
        lines = [logs.line(step, **{"reward/mean": reward, f"reward/{name[0]}": step}) for step in (1, 2)]
        logs.write(tmp_path / name, lines, [logs.sample(f"asked in {name}")], [f"train.lr={rate}"])
    show(tmp_path / "a/run", tmp_path / "b/run", "--output", tmp_path / "both.html")
    assert [(row["Run"], row["train.lr"], len(row)) for row in table(page, "runs")] == [
        ("a/run", "1e-05", 8),
        ("b/run", "2e-05", 8),
    ]
    assert [trace["y"] for trace in traces(page, "Reward")] == [[0.25, 0.25], [0.75, 0.75]]
    page.select_option("#axis", "time_s")
    page.select_option("#metric", "reward/b")
    assert traces(page, "reward/b") == [{"name": "b/run: reward/b", "x": [2, 4], "y": [1, 2]}]
    page.select_option("#run", label="b/run")
    assert page.locator(".group .text").first.text_content() == "asked in b/run"


def test_responses_are_found_and_show_the_version_of_each_part(tmp_path, page, show):
    mixed = logs.sample("second", "a😀 tool é", spans=[(3, 2), (None, 6), (4, 1)], reward=-1, problem="timeout")
    logs.write(tmp_path, [logs.line(1)], [logs.sample("first"), mixed])
    show(tmp_path)
    page.fill("#find", "😀 TOOL")
    spans = page.locator(".group .text span").evaluate_all("(all) => all.map((span) => [span.title, span.textContent])")
    assert spans == [["version 3", "a😀"], ["not sampled", " tool "], ["version 4", "é"]]
    assert page.get_by_text("no score: timeout").is_visible()
    assert "counted as -1" in page.locator(".group:visible").inner_text()
    page.fill("#find", "")
    page.locator(".group summary").nth(1).click()
    page.get_by_text("no score: timeout").wait_for()


def test_users_text_stays_text(tmp_path, page, show):
    folder, lines = tmp_path / "<b>run&lt;", [logs.line(1, **{MARKUP: 1.0, "kl": 0.1})]
    samples = [logs.sample(MARKUP, MARKUP, extras={MARKUP: 1.0}, notes={MARKUP: MARKUP})]
    logs.write(folder, lines, samples, [{"data": {"system_prompt": MARKUP}}], cause=MARKUP)
    logs.write(tmp_path / "plain", [logs.line(1)])
    show(folder, tmp_path / "plain")
    page.locator("#timeline .scatterlayer .point").hover(force=True)
    assert MARKUP in page.locator("#timeline .hovertext").text_content()
    page.select_option("#metric", MARKUP)
    assert len(traces(page, MARKUP)) == 1
    assert page.title() == "<b>run&lt;, plain · Tailrace"
    assert page.locator(".group .text").all_text_contents() == [MARKUP, "1", f"{MARKUP}{MARKUP}: {MARKUP}"]
    assert MARKUP in page.locator("#deaths").text_content()
    assert "<b>run&lt;: kl" in page.locator(".legendtext").all_text_contents()
    assert page.locator("main img, main a:not(.modebar-btn)").count() == 0  # in Plotly 6 its buttons are links


def test_a_run_that_has_not_begun_has_a_page(tmp_path, page, show):
    (tmp_path / "run.json").write_text('{"format": 1}')
    show(tmp_path)
    assert table(page, "runs")[0]["Steps"] == "0"
    assert page.get_by_text("No answers have been logged.").is_visible()


def test_a_prompts_images_are_beside_it_and_stored_once(tmp_path, page, show):
    wide, tall, gone = vision.picture(0, (600, 300)), vision.picture(1, (20, 50)), vision.picture(2)
    samples = [
        Sample.of(Group(Prompt(row, [1], "Which?", images=images), [Response(text="B", reward=1.0)]))
        for row, images in enumerate([[wide, tall], [wide], [gone], []])
    ]
    samples[3].images = ["../../config.yaml"]
    run = logs.write(tmp_path / "run", [logs.line(1), logs.line(2)], samples)
    assert len(list((run.samples / "images").iterdir())) == 3
    assert "thumbnails" not in (run.samples / "step-000001.jsonl").read_text()
    (run.samples / "images" / samples[2].images[0]).unlink()

    show(run.path)
    shown = page.locator(".pictured img")
    sizes = shown.evaluate_all(
        "(all) => Promise.all(all.map((i) => i.decode().then(() => [i.naturalWidth, i.naturalHeight])))"
    )
    assert sizes == [[224, 112], [20, 50]]
    boxes = "(all) => all.map((each) => each.getBoundingClientRect().toJSON())"
    first, second, words = page.locator(".pictured > *").evaluate_all(boxes)
    assert first["y"] == second["y"] == words["y"] and first["x"] < second["x"] < words["x"]
    assert first["height"] == second["height"] == 224
    lines = page.locator(".group summary").all()
    assert [line.locator("img").count() for line in lines] == [1, 1, 0, 0]
    assert len({round(line.bounding_box()["height"]) for line in lines}) == 1


def test_an_agents_episode_is_a_conversation_with_its_calls_and_branches(tmp_path, page, show):
    call = {"id": "0", "type": "function", "function": {"name": "look", "arguments": {"for": MARKUP}}}
    conversation = [
        Entry(None, {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Find it. " * 100}]}),
        Entry(0, {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call]}, 12, 0.5),
        Entry(None, {"role": "system", "content": "You search."}, fork="system"),
        Entry(2, {"role": "assistant", "content": MARKUP}, 1, 1.0, truncated=True),
        Entry(1, {"role": "tool", "content": "A needle."}),
        Entry(4, {"role": "assistant", "content": "Found."}, 3, 1.0),
    ]
    samples = [logs.sample(episode=Episode(conversation=conversation)), logs.sample()]
    show(logs.write(tmp_path / "run", [logs.line(1)], samples).path)
    assert page.locator(".speaker").all_text_contents() == [
        "1. user",
        "2. assistant · 12 tokens at temperature 0.5",
        "3. system",
        "4. assistant · 1 token at temperature 1 · cut off",
        "5. tool",
        "6. assistant · 3 tokens at temperature 1",
    ]
    branches = ["A new branch from the start, with another system prompt", "Going on after message 2"]
    assert page.locator(".branch").all_text_contents() == branches
    assert page.get_by_text("3 calls, 1 fork").is_visible()
    assert page.locator(".message summary").text_content().startswith("[image]Find it.")
    assert page.locator(".call").text_content().startswith('look({"for":"</script><img')
    assert MARKUP in page.locator(".message").nth(3).text_content() and not page.locator(".message img").count()
    page.locator("#find").fill("needle")
    page.get_by_text("1 group found.").wait_for()
