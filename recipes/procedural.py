"""GRPO on problems that reasoning-gym (Apache-2.0) generates, mixed by weight and scored by its own checkers.

    pip install reasoning-gym
    python recipes/procedural.py [KEY=VALUE]...

This recipe has been run only on a tiny random model.
"""

import functools
import json
import sys
from typing import Any

import reasoning_gym
from reasoning_gym.utils import extract_answer

import tailrace

# Each task has a weight, and the settings of its generator. READ A TASK'S `score_answer` BEFORE YOU ADD IT: those of
# binary_matrix, n_queens, spiral_matrix and string_insertion pass the model's text to `eval`, and others, such as
# countdown's, pass it to sympy's parser, which does the same. The four here only compare strings.
TASKS: dict[str, tuple[int, dict[str, int]]] = {
    "chain_sum": (3, {"max_terms": 3, "max_digits": 2}),
    "leg_counting": (1, {"min_animals": 1, "max_animals": 2, "max_instances": 4}),
    "spell_backward": (1, {"max_word_len": 5}),
    "word_sorting": (1, {"max_words": 4}),
}
TRAINING, HELD_OUT = 2000, 50  # problems of each task
SETTINGS = {
    "run_dir": "runs/procedural",
    "model": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "data": {"system_prompt": "Think briefly, and end with <answer>your answer</answer>.", "max_prompt_tokens": 384},
    "rollout": {"max_response_tokens": 128, "stop": ["</answer>"]},
    "train": {"steps": 200, "groups_per_step": 12, "lr": 1e-5, "eval_every": 20, "keep_best": True},
}


def rows(task: str, seed: int, size: int) -> list[dict[str, Any]]:
    """Problem i is made from `seed` + i, so two sets share none only if their seeds are `size` apart."""
    problems = reasoning_gym.create_dataset(task, seed=seed, size=size, **TASKS[task][1])
    return [
        {"prompt": problem["question"], "answer": problem["answer"], "data_source": task}
        | {"problem": json.dumps(problem)}
        for problem in problems
    ]


def data() -> dict[str, Any]:
    """Other seeds can still give the same small problem, so what is held out is also taken out of the training rows."""
    val = [row for task in TASKS for row in rows(task, seed=0, size=HELD_OUT)]
    held_out = {row["prompt"] for row in val}
    train = [[row for row in rows(task, HELD_OUT, TRAINING) if row["prompt"] not in held_out] for task in TASKS]
    return {"train": train, "weights": [weight for weight, _ in TASKS.values()], "val": val}


@functools.cache
def checker(task: str) -> Any:
    return reasoning_gym.create_dataset(task, seed=0, size=1, **TASKS[task][1])


def reward(solution_str: str, data_source: str, extra_info: dict[str, Any]) -> float:
    """1 for a right answer between the tags. The checkers' partial credit would go to any text that contains it."""
    answer = extract_answer(solution_str)
    if answer is None:
        return 0.0
    return float(checker(data_source).score_answer(answer, json.loads(extra_info["problem"])) == 1)


def main(*words: str) -> list[dict[str, Any]]:
    return tailrace.train(SETTINGS, {"data": data(), "reward": reward}, *words)


if __name__ == "__main__":
    main(*sys.argv[1:])
