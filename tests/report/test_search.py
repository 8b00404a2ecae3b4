import tempfile
from itertools import pairwise

import msgspec
import pytest

from tailrace.errors import InputError
from tailrace.report import index as index_module
from tailrace.report.excerpt import excerpts
from tailrace.report.index import Index
from tailrace.report.search import PAGE, Query, search
from tailrace.rundir.samples import Sample
from tailrace.system.disk import read_lines
from tests.report import logs


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(index_module, "BATCH_BYTES", 4000)


def ask(index, **parameters):
    return search(index.folder, index.update(), Query.of(parameters))


def texts(found):
    return ["".join(text for _, text in hit.responses[0].pieces) for hit in found.hits]


@pytest.mark.parametrize(
    ("parameters", "wanted", "rank"),
    [
        ({}, lambda step, group, response: True, lambda step, response: -step),
        ({"sort": "step", "steps": "3-5"}, lambda step, *_: 3 <= step <= 5, lambda step, _: step),
        ({"sort": "-reward", "steps": "7-"}, lambda step, *_: step >= 7, lambda _, r: r.reward and -r.reward),
        ({"sort": "reward", "source": "code"}, lambda _, g, r: g.data_source == "code", lambda _, r: r.reward),
        ({"sort": "extras.format"}, lambda *_: True, lambda _, r: r.extras.get("format")),
        ({"sort": "-tokens", "only": "truncated"}, lambda _, g, r: r.truncated, lambda _, r: -r.tokens),
        ({"only": "unscored", "steps": "-9"}, lambda step, g, r: step <= 9 and r.reward is None, lambda *_: 0),
        ({"steps": "newest"}, lambda step, *_: step == 12, lambda *_: 0),
        ({"find": "école"}, lambda _, g, r: "ÉCOLE" in r.text, lambda *_: 0),
        ({"find": "A+B"}, lambda _, g, r: "a+b" in r.text, lambda *_: 0),
        ({"find": "beta", "in": "prompts"}, lambda _, g, r: g.row == 1, lambda *_: 0),
    ],
)
def test_a_search_equals_a_plain_loop_over_the_files(tmp_path, parameters, wanted, rank):
    run, expected = logs.varied(tmp_path), []
    for step in range(12, 0, -1):
        for group in read_lines(run.samples / f"step-{step:06d}.jsonl", Sample):
            expected += [(rank(step, each), step, each.text) for each in group.responses if wanted(step, group, each)]
    expected.sort(key=lambda each: (each[0] is None, each[0] or 0))
    index = Index(run.samples, "train")
    pages = [ask(index, **parameters, page=str(page)) for page in range(1, len(expected) // PAGE + 2)]
    listed = [(hit.step, text) for page in pages for hit, text in zip(page.hits, texts(page), strict=True)]
    assert listed == [(step, text) for _, step, text in expected]
    assert pages[0].total == len(expected) > 0 and len(index.update().batches) > 2


def test_a_prompt_is_followed_from_the_first_step_to_the_last(tmp_path):
    found = ask(Index(logs.varied(tmp_path).samples, "val"), split="val", prompt="1")
    assert (found.total, found.steps, {hit.row for hit in found.hits}) == (39, 13, {1})
    assert [hit.step for hit in found.hits] == [step for step in (12, 9, 7, 4, 2, 0) for _ in range(3)]


def test_the_index_follows_files_that_are_added_torn_written_anew_and_removed(tmp_path):
    run = logs.varied(tmp_path)
    index, newest = Index(run.samples, "train"), run.samples / "step-000013.jsonl"
    assert ask(index, find="fresh").total == 0
    line = msgspec.json.encode(logs.sample(text="fresh")) + b"\n"
    newest.write_bytes(line + line[:30])
    found = ask(index, find="fresh")
    assert (found.total, found.contents.damaged_lines) == (1, 0)
    newest.write_bytes(line + b"{\n" + line)
    found = ask(index, find="fresh")
    assert (found.total, found.contents.damaged_lines) == (2, 1)

    before = index.update()
    for step in range(3, 14):  # as a resume does
        (run.samples / f"step-{step:06d}.jsonl").unlink()
    run.write_samples("step", 3, [logs.sample(text="again")])
    stale = search(run.samples, before, Query(steps="3"))
    assert (stale.hits, stale.complete) == ([], False)
    found = ask(index, steps="3-")
    assert (texts(found), found.contents.responses, found.contents.last_step) == (["again"], 19, 3)


def test_following_a_run_makes_few_batches(tmp_path):
    run = logs.write(tmp_path, [])
    index = Index(run.samples, "train")
    assert ask(index).total == 0
    for step in range(1, 41):
        run.write_samples("step", step, [logs.sample()])
        assert ask(index).total == step
    assert len(index.update().batches) <= 4


def test_an_index_that_is_not_ready_has_the_newest_steps_and_says_so(tmp_path):
    index = Index(logs.varied(tmp_path).samples, "train")
    found = search(index.folder, index.update(patience_s=0), Query())
    assert (found.complete, found.hits[0].step) == (False, 12)
    assert 0 < found.total == found.contents.responses < ask(index).total == 108


@pytest.mark.parametrize("has_room", [True, False])
def test_a_search_leaves_no_file_anywhere(tmp_path, monkeypatch, has_room):
    run = logs.varied(tmp_path / "run")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path if has_room else tmp_path / "missing"))
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert ask(Index(run.samples, "train"), find="alpha").total > 0
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


@pytest.mark.parametrize(
    "parameters", [{"steps": "x"}, {"sort": "text"}, {"only": "row"}, {"page": "0"}, {"prompt": "9" * 30}]
)
def test_a_query_that_cannot_be_read_is_refused_by_name(parameters):
    with pytest.raises(InputError, match=next(iter(parameters))):
        Query.of(parameters)


def test_an_excerpt_covers_the_run_and_has_its_extremes_and_what_the_diagnosis_points_at(tmp_path):
    run = logs.write(tmp_path, [])
    special = {37: {"reward": 9.0}, 58: {"reward": -9.0}, 71: {"tokens": 99}, 43: {"reward": 0.75}}
    for step in range(1, 101):
        plain, odd = logs.response("plain", 0.5), logs.response("odd", **{"reward": 0.5, **special.get(step, {})})
        run.write_samples("step", step, [Sample(0, "s", "x" * 800, 1, [each]) for each in (plain, plain, odd)])
    excerpt = excerpts(run.samples, 60_000, views=[{"steps": "40-45", "sort": "-reward"}])["train"]
    steps = [group.step for group in excerpt.groups]
    assert 55_000 < len(msgspec.json.encode(excerpt.groups)) < 60_100
    assert (steps[0], steps[-1], excerpt.contents.responses) == (1, 100, 300)
    assert max(b - a for a, b in pairwise(steps)) <= 8
    assert {group.step for group in excerpt.groups if group.offset > 1900} >= special.keys()


def test_an_excerpt_has_the_same_validation_prompts_at_every_step(tmp_path):
    run = logs.write(tmp_path, [])
    for step in range(0, 201, 10):  # Responses grow, so that the first so many bytes of a file are ever fewer prompts.
        run.write_samples("val", step, [Sample(row, "s", "?", 1, [logs.response("x" * 5 * step)]) for row in range(99)])
    by_step = {}
    for group in excerpts(run.samples, 60_000, disputed={77})["val"].groups:
        by_step.setdefault(group.step, []).append(group.row)
    assert by_step.keys() >= {0, 100, 200}
    assert all(rows == by_step[0] for rows in by_step.values())
    assert 10 < len(by_step[0]) < 99 and {0, 77, 98} <= set(by_step[0])


def test_an_excerpt_of_a_short_run_is_all_of_it(tmp_path):
    kept = excerpts(logs.varied(tmp_path).samples, 1 << 20)
    assert [len(kept[split].groups) for split in ("train", "val")] == [36, 26]
