import re
import time

import msgspec

import tailrace
from tailrace.report import html
from tailrace.report.index import Index
from tailrace.report.search import Query, search
from tailrace.rundir.control import ScaleReply, Snapshot
from tailrace.rundir.samples import Sample
from tests import browser
from tests.report import logs
from tests.report.reader import address, click_curve, column, find, settled, table, traces, visit

# Records every element that is resized from now on.
WATCH = """async () => {
    const moved = (window.moved = []), sizes = new Map();
    const observer = new ResizeObserver((entries) => {
        for (const { target, contentRect: { width, height } } of entries.filter(({ target }) => target.isConnected)) {
            if (sizes.has(target)) moved.push([target.id || target.className, sizes.get(target), [width, height]]);
            sizes.set(target, [width, height]);
        }
    });
    for (const element of document.querySelectorAll("body, body *:not(.plot-container *)")) observer.observe(element);
    await new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)));
}"""
FITTED = """() => [...document.querySelectorAll(".main-svg")]
    .every((svg) => Math.abs(svg.clientWidth - svg.closest(".chart, #timeline").clientWidth) < 2)"""
BOXES = """() => [...document.querySelectorAll("section, section > *, .card, #runs td, .main-svg, #list, #reader")]
    .map((element) => [element.id || element.tagName, element.getBoundingClientRect().toJSON()])"""


def test_a_gamed_reward_is_diagnosed_and_one_click_shows_the_offending_responses(run, page, serve):
    def gameable(solution_str, ground_truth):
        """It pays for sounding sure, whatever the response says."""
        return {"score": solution_str.split().count("yes") / 8, "acc": float(solution_str == str(ground_truth))}

    more = ["train.steps=24", "train.lr=1e-2", "rollout.group_size=16", "max_staleness=0"]
    tailrace.train(*run.words, *more, reward=gameable)
    page.set_viewport_size({"width": 1440, "height": 900})
    page.goto(serve(run.dir).url)
    finding = page.locator("#findings [data-kind=accuracy_gap]")
    assert "reward hacking" in finding.text_content()

    finding.get_by_role("link", name="Read these responses").click()
    settled(page)
    assert set(page.locator(".snippet").all_text_contents()[:10]) == {" ".join(["yes"] * 8)}
    assert re.match(r"reward 1\b.*acc 0", " ".join(page.locator("#reader .response .facts > *").all_text_contents()))
    assert 0 < page.locator("#reader .response .text").bounding_box()["y"] < 900


def test_a_live_page_stays_still_and_follows_the_newest_step_unless_it_is_being_read(tmp_path, page, serve):
    run = logs.varied(tmp_path)

    def take(step, waiting_for):
        run.write_samples("step", step, [logs.sample(text=f"written at {step} " * step)] * (step - 10))
        run.add_metrics(logs.line(step, **{"reward/mean": 1 / step, "response_length/truncated": 0.9}))
        run.control.show(Snapshot(step, 99, step, waiting_for, {}, [], ScaleReply(), written_at=time.time() + 600))

    def advance(step, waiting_for):
        take(step, waiting_for)
        page.locator("#runs").get_by_text(waiting_for).wait_for()

    take(13, "rollout")
    page.goto(f"{serve(run.path).url}#steps=newest")
    settled(page)
    page.wait_for_function(browser.DRAWN)
    assert page.is_checked("#follow") and column(page, 1) == ["13"] * 3
    before, began = page.evaluate(BOXES), time.monotonic()
    page.evaluate(WATCH)

    advance(14, "a very slow reward " * 9)
    page.locator("#reader").get_by_text("written at 14").wait_for()
    assert column(page, 1) == ["14"] * 4
    page.locator(".hit").nth(2).click()
    page.mouse.move(0, 0)
    advance(15, "the trainers")
    page.locator("#news").wait_for()
    assert column(page, 1) == ["14"] * 4
    page.wait_for_timeout(1000 * max(0, began + 10 - time.monotonic()))
    assert page.evaluate("moved") == []
    assert page.evaluate(BOXES) == before

    page.click("#news")
    page.locator("#reader").get_by_text("written at 15").wait_for()

    page.set_viewport_size({"width": 480, "height": 900})
    page.locator("#responses").evaluate("(section) => section.scrollIntoView()")
    page.mouse.move(0, 0)
    page.wait_for_function(FITTED)
    before = page.evaluate(BOXES)
    advance(16, "validation, which takes a while")
    page.locator("#reader").get_by_text("written at 16").wait_for()
    assert page.evaluate(BOXES) == before
    assert page.evaluate("document.documentElement.scrollWidth") <= 480


def test_a_metric_that_appears_later_moves_no_other_chart(tmp_path, page, serve):
    run = logs.write(tmp_path, [logs.line(1)])
    page.goto(serve(run.path).url)
    titles = page.locator("#panels h3:visible")
    before = {title.text_content(): title.bounding_box() for title in titles.all()}
    run.amend_metrics(1, {"val/score": 0.5})
    page.evaluate("poll()")
    assert traces(page, "Validation")[0]["y"] == [0.5]
    after = {title.text_content(): title.bounding_box() for title in titles.all()}
    assert len(before) > 1 and after == {**before, "Validation": after["Validation"]}


def test_the_controls_search_the_whole_run_and_the_address_holds_the_view(tmp_path, page, serve):
    run = logs.varied(tmp_path, steps=45)
    for step in range(1, 41):
        needle = logs.response("hay " * 500 + "a Needle.", step / 100, truncated=step % 2 == 0, extras={"part": -step})
        run.write_samples("step", step, [Sample(step % 4, f"source {step % 4}", "Look.", "", [needle])])
    server = serve(run.path)
    page.goto(server.url)
    find(page, "NEEDLE")
    assert page.text_content("#found") == "40 responses in 40 steps"
    assert page.locator(".hit mark").all_text_contents() == ["Needle"] * 40
    page.select_option("#only", label="cut off")
    page.select_option("#source", "source 2")
    page.select_option("#sort", label="part, highest first")
    page.fill("#steps", "5 – 20")  # noqa: RUF001
    page.press("#steps", "Enter")
    settled(page)
    assert (column(page, 1), column(page, 2)) == (["6", "10", "14", "18"], ["-6", "-10", "-14", "-18"])
    page.press("#list", "ArrowDown")

    page.reload()
    settled(page)
    view = {"find": "NEEDLE", "only": "truncated", "source": "source 2", "sort": "-extras.part", "steps": "5-20"}
    assert address(page) == {**view, "open": "10.0.0"}
    assert {name: page.input_value(f"#{name}") for name in view} == view
    assert page.text_content("#reader .actions b") == "Step 10"
    page.go_back()
    settled(page)
    assert len(column(page, 1)) == 10

    visit(page, find="LOOK", **{"in": "prompts"})
    assert page.locator("#reader mark").all_text_contents() == ["Look"]
    visit(page, steps="soon")
    assert page.text_content("#nothing") == "Give one step, or a range such as 100-200."
    visit(page)
    page.click("#next")
    settled(page)
    assert page.text_content("#found").startswith("51–85 of 85 responses")  # noqa: RUF001

    click_curve(page, "Reward", 30, 0.4)
    assert (address(page), column(page, 1)) == ({"sort": "-reward", "steps": "30"}, ["30"])
    visit(page, split="val")
    page.get_by_role("link", name="Follow this prompt").click()
    settled(page)
    titles = page.locator("#columns .column > .line b")
    assert titles.all_text_contents() == [f"Step {step}" for step in (0, 9, 18, 27, 36, 45)]
    assert len({title.bounding_box()["y"] for title in titles.all()}) == 1
    assert "46 steps, of which 6 steps are shown" in page.text_content("#found")

    visit(page, steps="30")
    server.shutdown()
    server.server_close()
    visit(page, steps="31")
    assert (column(page, 1), page.text_content("#reader"), page.text_content("#found")) == ([], "", "")
    assert page.text_content("#nothing") == "The server has stopped."


def test_a_file_finds_what_the_server_would(tmp_path, page, show):
    run = logs.varied(tmp_path)
    run.write_samples("step", 1, [logs.sample(text="at 300 \N{KELVIN SIGN} é")])
    show(run.path)
    queries = [
        *({"sort": sign + key} for sign in ("", "-") for key in ("step", "reward", "tokens", "extras.format")),
        *({"find": text} for text in ("école", "A+B", "οδος", "😀 ", "e\nb", ".*", "300 k", "k É")),
        *({"steps": steps} for steps in ("0", "4", "3-5", "-2", "11-", "newest")),
        {"only": "unscored", "source": "code"},
        {"only": "truncated", "split": "val"},
        {"find": "beta", "in": "prompts"},
        {"page": "3", "sort": "-reward"},
        {"prompt": "1", "split": "val"},
    ]
    for parameters in queries:
        query = Query.of(parameters)
        served = search(run.samples, Index(run.samples, query.split).update(), query)
        assert page.evaluate("(query) => search(0, query)", parameters) == msgspec.json.decode(
            msgspec.json.encode(served)
        ), parameters


def test_a_file_says_what_it_has_left_out(tmp_path, page, show, monkeypatch):
    monkeypatch.setattr(html, "MOST_BYTES", 12_000)
    run = logs.write(tmp_path, [logs.line(step) for step in range(1, 201)], [logs.sample("x" * 600)])
    (run.samples / "step-000007.jsonl").write_text("{\n")
    show(run.path)
    held = len(column(page, 1))
    assert page.text_content("#found").endswith("of those in this file")
    for said in (f"holds {held} of the 199 logged responses", "--serve", "199 of the 200 groups", "damaged: 1 line"):
        assert said in page.text_content("#left-out")
    visit(page, steps="2")
    page.get_by_role("link", name="Step 1 is the nearest").click()
    settled(page)
    assert column(page, 1) == ["1"]


def test_runs_are_compared(tmp_path, page, show):
    solves = {"a": {"both", "only a"}, "b": {"both", "only b", "b too", "new"}}
    for name, reward, rate in (("a", 0.25, "1e-5"), ("b", 0.75, "2e-5")):
        lines = [logs.line(step, **{"reward/mean": reward, f"of/{name}": step}) for step in (1, 2, 3)]
        run = logs.write(tmp_path / name / "run", lines, [logs.sample(f"asked in {name}")], [f"train.lr={rate}"])
        prompts = ["new"] * (name == "b") + ["both", "neither", "only a", "only b", "b too"]
        responses = [
            logs.response(f"{name} says", 0.5, extras={"acc": float(prompt in solves[name])}) for prompt in prompts
        ]
        run.write_samples("val", 3, [Sample(row, "s", prompts[row], 1, [each]) for row, each in enumerate(responses)])
    with run.timeline_file.open("a") as timeline:
        timeline.writelines(f'{{"time_s":0,"role":"rollout","rank":{rank},"state":"idle"}}\n' for rank in range(7))
    show(tmp_path / "a/run", tmp_path / "b/run")

    assert table(page, "differences") == [{"Setting": "train.lr", "a/run": "1e-05", "b/run": "2e-05"}]
    legends = page.locator("#panels .card:visible > .key").all()
    assert len(legends) > 3
    assert all(legend.locator("button").all_text_contents() == ["a/run", "b/run"] for legend in legends)
    sides = [side.locator("h3, summary").all_text_contents() for side in page.locator("#disputes .card").all()]
    assert sides == [
        ["Only a/run solves 1 prompt", "row 2 only a"],
        ["Only b/run solves 2 prompts", "row 4 only b", "row 5 b too"],
    ]
    assert "share 5 prompts. Left out: 1 prompt" in page.text_content("#comparison-note")
    page.get_by_text("b too").click()
    page.locator(".dispute .response").first.wait_for()
    assert page.locator(".dispute .response .text").all_text_contents() == ["b says", "a says"]

    workers = page.locator("#timeline .main-svg").first
    workers.scroll_into_view_if_needed()
    size = workers.bounding_box()
    click_curve(page, "Reward", 2, 0.7)
    assert (address(page)["run"], page.text_content("#reader .prompt .text")) == ("b/run", "asked in b")
    workers.scroll_into_view_if_needed()
    page.locator("#timeline .ytick", has_text="rollout 6").wait_for()
    page.select_option("#axis", "time_s")
    page.wait_for_function("() => document.querySelector('.card:not([hidden]) .chart').data[0].x[0] === 2")
    assert [workers.bounding_box()[side] for side in ("width", "height")] == [size["width"], size["height"]]

    legends[0].get_by_text("a/run").click()
    page.wait_for_function("() => document.querySelector('.card:not([hidden]) .chart').data.length === 1")
    page.select_option("#metric", "of/b")
    assert traces(page, "of/b") == [{"name": "b/run: of/b", "x": [2, 4, 6], "y": [1, 2, 3]}]
