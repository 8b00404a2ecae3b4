import os
import re
import signal
import subprocess
import sys

import pytest

from tailrace.group import Entry, Episode, Group, Prompt, Response
from tailrace.report.index import Index
from tailrace.report.search import Query, search
from tailrace.rundir.samples import Sample, SampleResponse
from tests import vision
from tests.report import logs
from tests.report.reader import find, settled, table, traces, visit

MARKUP = "</script><img src=x onerror=\"document.title='ran'\"><!-- <a href='x'>&amp; {{ 1 }} %{x}"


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
            page.locator("#runs .finished").wait_for()
            visit(page, split="val", steps=16, prompt=3)
            assert page.get_by_text("val row 3").is_visible()
        finally:
            server.terminate()
    page.locator("#trouble", has_text="The server has stopped.").wait_for()

    show(run.dir)
    steps = run.steps()
    assert {key: table(page, "runs")[0][key] for key in ("Run", "Steps", "Deaths")} == {
        "Run": "run",
        "Steps": "16",
        "Deaths": "1",
    }
    assert page.locator("#findings li > span").first.text_content() in output
    panels = {
        "Reward": "reward/mean",
        "Response length, in tokens": "response_length/mean",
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
    page.get_by_role("link", name="Its group of 4").click()
    settled(page)
    prompt, truth, *responses = page.locator("#followed .text").all_text_contents()
    assert (prompt, truth, responses) == (
        group["prompt"],
        str(group["ground_truth"]),
        [a["text"] for a in group["answers"]],
    )
    titles = page.locator("#followed .text span").evaluate_all("(spans) => spans.map((span) => span.title)")
    assert titles == [f"version {version}" for response in group["answers"] for version, _ in response["spans"]]


def test_a_response_shows_the_version_of_each_part_in_grey_and_rewards_are_told_apart(tmp_path, page, show):
    mixed = logs.sample("second", "a😀 tool é", spans=[(3, 2), (None, 6), (4, 1)], reward=-1, problem="timeout")
    close = [logs.sample(reward=reward) for reward in (0.9996, 1.0004, 1.0, 0.12341, 0.12344)]
    show(logs.write(tmp_path, [logs.line(1)], [*close, mixed]).path)
    assert page.locator(".hit b").all_text_contents() == ["0.9996", "1.0004", "1", "0.12341", "0.12344", "-1"]
    assert page.text_content("#reader .response b") == "reward 0.9996"
    find(page, "😀 TOOL")
    spans = page.locator("#reader .text span")
    parts = spans.evaluate_all("(all) => all.map((span) => [span.title, span.textContent])")
    assert parts == [["version 3", "a😀"], ["not sampled", " tool "], ["version 4", "é"]]
    assert page.locator("#reader mark").all_text_contents() == ["😀", " tool"]
    shades = spans.evaluate_all("(all) => all.map((span) => getComputedStyle(span).backgroundColor.match(/\\d+/g))")
    assert shades[0] != shades[2] and all(len(set(shade[:3])) == 1 for shade in shades)
    assert all(said in page.text_content("#reader") for said in ("no score: timeout", "counted as -1"))


def test_a_preference_run_has_its_pairs_and_nothing_about_rewards(tmp_path, page, show):
    pair = Sample(0, "pairs", "Say it.", None, [SampleResponse(text, 2, False, []) for text in ("yes", "no")])
    lines = [{"step": step, "time_s": step, "loss": 1 / step, "dpo/accuracy": 0.5} for step in (1, 2)]
    show(logs.write(tmp_path, lines, [pair], ["algorithm=dpo"]).path)
    assert page.locator("#panels h3:visible").all_text_contents() == ["Loss", "Pairs ranked rightly"]
    assert page.locator(".hit b").all_text_contents() == ["chosen", "rejected"] * 2
    assert not re.search("reward|score", page.locator("#responses").inner_text(), re.IGNORECASE)
    visit(page, steps=2, prompt=0)
    chosen, rejected = (each.bounding_box() for each in page.locator("#columns .response").all())
    assert chosen["y"] == rejected["y"] and chosen["x"] < rejected["x"]


def test_a_scorers_accuracy_is_not_charted_as_that_of_pairs(tmp_path, page, show):
    lines = [{"step": 1, "time_s": 1.0, "loss": 2.0, "val/score": 0.5, "val/accuracy": 0.5}]
    show(logs.write(tmp_path, lines, words=["algorithm=sft"]).path)
    assert page.locator("#panels h3:visible").all_text_contents() == ["Validation", "Loss"]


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
    assert page.locator("#reader :is(.text, .remark)").all_text_contents() == [
        MARKUP,
        "1",
        MARKUP,
        f"{MARKUP}: {MARKUP}",
    ]
    find(page, MARKUP)
    assert page.locator("#results mark").all_text_contents() == [MARKUP, MARKUP]
    visit(page, sort=MARKUP)
    assert MARKUP in page.text_content("#nothing")
    assert MARKUP in page.locator("#deaths").text_content()
    assert "<b>run&lt;" in page.locator(".key button").all_text_contents()
    assert page.locator("main img, main a[href=x]").count() == 0


def test_a_run_that_has_not_begun_has_a_page(tmp_path, page, show):
    (tmp_path / "run.json").write_text('{"format": 1}')
    show(tmp_path)
    assert table(page, "runs")[0]["Steps"] == "0"
    assert page.get_by_text("No responses have been logged.").is_visible()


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
    lines = page.locator(".hit").all()
    assert [line.locator("img").count() for line in lines] == [1, 1, 0, 0] * 2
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
    run = logs.write(tmp_path / "run", [logs.line(1)], samples)
    show(run.path)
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
    find(page, "needle")
    assert (page.text_content("#found"), page.text_content(".message mark")) == ("1 response", "needle")
    assert search(run.samples, Index(run.samples, "train").update(), Query(find="needle")).total == 1
