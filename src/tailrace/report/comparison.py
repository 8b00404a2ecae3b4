"""The validation prompts that one run solves and another does not, by the rules of `tailrace compare`."""

from collections.abc import Hashable, Sequence

import msgspec

from tailrace.report.files import SamplesFile, list_files
from tailrace.rundir.comparison import is_solved, problem_of
from tailrace.rundir.directory import RunDirectory
from tailrace.rundir.samples import Sample

_SHOWN = 200  # characters of a prompt


class Disputed(msgspec.Struct):
    """A prompt that some run solves and another does not. Its lists have an entry for each run."""

    prompt: str
    rows: list[int | None]
    """None for a run that was not validated on it."""
    solved: list[bool]


class Comparison(msgspec.Struct):
    steps: list[int | None]
    """That of each run's latest validation, if it has one with scores."""
    shared: list[list[int]]
    """For each two runs, on how many prompts both were validated."""
    disputed: list[Disputed]


def compare_validations(runs: Sequence[RunDirectory]) -> Comparison | None:
    if len(runs) < 2:
        return None
    latest = [max(list_files(run.samples, "val").values(), default=None) for run in runs]
    problems = [_by_problem(_if_scored(file)) if file else {} for file in latest]
    disputed = []
    for problem in dict.fromkeys(problem for own in problems for problem in own):
        samples = [own.get(problem) for own in problems]
        posed = [sample for sample in samples if sample]
        if len(set(map(is_solved, posed))) == 2:
            rows = [sample.row if sample else None for sample in samples]
            solved = [sample is not None and is_solved(sample) for sample in samples]
            disputed.append(Disputed(posed[0].prompt[:_SHOWN], rows, solved))
    shared = [[len(first.keys() & second.keys()) for second in problems] for first in problems]
    steps = [file.step if file and own else None for file, own in zip(latest, problems, strict=True)]
    return Comparison(steps, shared, disputed)


def _if_scored(file: SamplesFile) -> list[Sample]:
    """Return a validation's groups, or none if it has no scores. A run with no reward has not failed to solve them."""
    samples = list(file.read()[0].values())
    scored = any(response.reward is not None for sample in samples for response in sample.responses)
    return samples if scored else []


def _by_problem(samples: Sequence[Sample]) -> dict[Hashable, Sample]:
    """Of the rows that pose the same problem, take the first that is solved, or else the first."""
    chosen: dict[Hashable, Sample] = {}
    for sample in samples:
        problem = problem_of(sample)
        if problem not in chosen or (is_solved(sample) and not is_solved(chosen[problem])):
            chosen[problem] = sample
    return chosen
