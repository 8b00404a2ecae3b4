"""Real runs with a value head, a reference, adapters and teachers, through resumes and deaths."""

import json
import os
import signal

import msgspec
import peft
import pytest
import torch

import tailrace
from tailrace.report import responses as shown
from tailrace.rundir.samples import Sample
from tests import tiny
from tests.run.harness import untimed


@pytest.mark.parametrize(
    "words",
    [
        "algorithm=ppo algorithm.kl_reward_coef=0.1 algorithm.correction=token train.mini_batches=2 train.workers=2",
        "algorithm=gspo algorithm.kl_coef=0.1 lora=4 train.passes=2 "
        "rollout.top_p=0.9 algorithm.correction=token_score_centering",
    ],
    ids=["value head", "adapters"],
)
def test_a_resumed_run_is_the_same_as_an_unbroken_one(run, tiny_model, words):
    words = [*run.words, *words.split(), run.validating, "max_staleness=0", "train.eval_every=2"]
    unbroken = tailrace.train(*words, "train.steps=4", run_dir=run.folder / "unbroken")
    tailrace.train(*words, "train.steps=2")
    with pytest.raises(tailrace.InputError, match=r"a different (lora|algorithm\.advantage)"):
        tailrace.train(*words, "algorithm=grpo", "lora=0")
    resumed = tailrace.train(*words, "train.steps=4")
    assert untimed(resumed) == untimed(unbroken)
    assert resumed[1]["kl"] < resumed[-1]["kl"] and max(line["logprob_gap"] for line in resumed[1:]) < 1e-5

    ids, first = torch.tensor([tiny.tokens(6)]), tiny.reference(tiny_model())
    trained = tiny.reference(run.dir / "model")(ids).logits
    assert not torch.allclose(trained, first(ids).logits, atol=1e-3)
    if "lora=4" in words:
        adapted = peft.PeftModel.from_pretrained(first, run.dir / "adapter")
        torch.testing.assert_close(adapted(ids).logits, trained, atol=1e-5, rtol=0)


def test_each_source_goes_to_its_own_teacher_whose_death_loses_nothing(run, tiny_model):
    """One teacher is the student itself, which at a learning rate of 0 is never any distance from it."""
    rows = [{"prompt": f"say {n % 10}", "data_source": "ab"[n % 2], "index": n} for n in range(16)]
    (run.folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    teachers = json.dumps({"a": str(tiny_model()), "b": str(tiny_model("qwen3", 1))})
    words = ["train.lr=0", "train.epochs=1", "train.groups_per_step=1", "algorithm.kl_coef=0.1", run.reward("gated")]
    gate = run.hold(5)
    process = run.start(f"distill.teacher={teachers}", "data.shuffle=false", *words)
    run.advance(4)
    for role, rank in (("teacher", 1), ("reference", 0)):
        os.kill(run.pid(role, rank), signal.SIGKILL)
    gate.unlink()
    assert "teacher worker 1" in run.end(process, 0)
    assert run.trained_rows() == list(range(16))
    far = {entry["row"]: abs(run.steps()[entry["step"] - 1]["distill/kl"]) > 1e-3 for entry in run.lines("ledger")}
    assert far == {row: row % 2 == 1 for row in range(16)}


def test_pure_distillation_needs_no_responses_and_lowers_the_held_out_kl(run, tiny_model):
    for name, numbers in (("train", "0123456"), ("val", "789")):
        (run.folder / f"{name}.csv").write_text("prompt\n" + "".join(f"say {n}\n" for n in numbers))
    settings = {
        "data": {"train": run.folder / "train.csv", "val": run.folder / "val.csv"},
        "distill": tiny_model("llama", 1),
        "reward": "none",
        "eval": {"temperature": 1, "group_size": 16},
    }
    first, *lines = tailrace.train(
        *run.words, "max_staleness=0", "rollout.group_size=16", "train.steps=40", "train.lr=1e-2", **settings
    )
    assert lines[-1]["val/kl"] < 0.7 * first["val/kl"]
    assert lines[0]["distill/kl"] == pytest.approx(first["val/kl"], rel=0.3)
    assert (lines[-1]["reward/mean"], lines[-1]["val/score"], lines[-1]["val/missing"]) == (None, None, 0)
    again = tailrace.evaluate(*run.words, model=run.dir / "model", **settings)
    assert again["val/kl"] == pytest.approx(lines[-1]["val/kl"], rel=0.05)


def test_responses_from_the_data(run, tiny_model):
    rows = [{"prompt": "say 1", "worked": ["yes no", "red " * 20]}, {"prompt": "say 2", "worked": 7}]
    (run.folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    words = [f"distill={tiny_model('llama', 1)}", "distill.loss=forward_kl", "distill.top_k=64", "reward=none"]
    (line,) = tailrace.train(*run.words, *words, "distill.response_key=worked", "train.steps=1")
    responses, divergences = [([1, 3, 9], [4, 5, 2]), ([1, 3, 9], [6] * 8), ([1, 3, 10], [15, 2])], []
    for prompt, response in responses:
        ids = torch.tensor([prompt + response])
        student, teacher = (tiny.reference(tiny_model("llama", n))(ids).logits[0, 2:-1].log_softmax(-1) for n in (0, 1))
        divergences += (teacher.exp() * (teacher - student)).sum(-1).tolist()
    assert (line["response_tokens"], line["response_length/truncated"]) == (13, pytest.approx(1 / 3))
    assert line["loss"] == pytest.approx(sum(divergences) / 13, rel=1e-4)
    logged = (run.dir / "samples/step-000001.jsonl").read_bytes().splitlines()
    groups = [shown.Group.of(msgspec.json.decode(each, type=Sample), step=1, offset=0) for each in logged]
    responses = [response for group in groups for response in group.responses]
    assert [(response.given, response.versions) for response in responses] == [("given", [])] * 3
    assert {version for response in responses for version, _ in response.pieces} == {None}
    with pytest.raises(tailrace.InputError, match=r"no column 'other' \(distill\.response_key\)"):
        tailrace.train(*run.words, *words, "distill.response_key=other")


def test_a_teacher_that_does_not_fit_is_refused_or_warned_of(run, tiny_model, caplog):
    other = tiny_model("llama", 1, ("green",))
    for teacher, message in [
        (other, f"distill.teacher={other} and model.path={tiny_model()} have different vocabularies.*'green' is 50"),
        ({"other": tiny_model()}, r"data_source 'train', but distill\.teacher has only \['other'\]"),
        (run.folder, r"distill\.teacher: .* has no readable config\.json"),
    ]:
        with pytest.raises(tailrace.InputError, match=message):
            tailrace.train(*run.words, distill={"teacher": teacher})
    tailrace.train(*run.words, "train.steps=1", "distill.loss=k1", distill=tiny_model(eos_token_id=7))
    assert "end a response with different tokens, [2, 7] and [2]" in caplog.text
