"""`tailrace compare`: two evaluations of the same prompts, paired prompt by prompt."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec

from tailrace.errors import InputError
from tailrace.observe.uncertainty import standard_error
from tailrace.rundir.samples import Sample, SampleResponse

_SHOWN, _WIDTH = 10, 100  # prompts of each side in the text, and characters of each


def compare(first: Path, second: Path) -> dict[str, Any]:
    """The scores are those of `val/score`. The difference is the second's less the first's."""
    pairs = zip(*_paired(_read(first), _read(second), first, second), strict=True)
    if not (played := [pair for pair in pairs if all(sample.responses for sample in pair)]):
        raise InputError(f"{first} and {second} have no prompt for which the agent called the model in both")
    before, after = zip(*played, strict=True)
    problems, scores = list(map(problem_of, before)), [_scores(before), _scores(after)]
    differences = [new - old for old, new in zip(*scores, strict=True)]
    solved = list(zip(map(is_solved, before), map(is_solved, after), strict=True))

    def side(file: Path, own: int) -> dict[str, Any]:
        only = [
            {"row": sample.row, "data_source": sample.data_source, "prompt": sample.prompt}
            for sample, both in zip((before, after)[own], solved, strict=True)
            if both[own] and not both[1 - own]
        ]
        error = standard_error(scores[own], problems)
        return {"file": str(file), "score": fmean(scores[own]), "stderr": error, "only_it_solves": only}

    return {
        "prompts": len(before),
        "difference": fmean(differences),
        "stderr": standard_error(differences, problems),
        "better": sum(difference > 0 for difference in differences),
        "worse": sum(difference < 0 for difference in differences),
        "first": side(first, 0),
        "second": side(second, 1),
    }


def describe(comparison: dict[str, Any]) -> str:
    def with_error(value: str, error: float | None) -> str:
        return value if error is None else f"{value} ± {error:.4f}"

    sides = {name: comparison[name] for name in ("first", "second")}
    lines = [
        f"{name:<11}{with_error(format(s['score'], ' .4f'), s['stderr'])}  {s['file']}" for name, s in sides.items()
    ]
    lines += [
        f"difference {with_error(format(comparison['difference'], '+.4f'), comparison['stderr'])}  second less first, "
        "paired; each ± is one standard error",
        "Of {prompts} prompts, the second scores higher on {better} and lower on {worse}.".format_map(comparison),
    ]
    for name, side in sides.items():
        if only := side["only_it_solves"]:
            lines += ["", f"Only the {name} solves {len(only)}:"]
            lines += [f"  row {each['row']}: {' '.join(each['prompt'].split())[:_WIDTH]}" for each in only[:_SHOWN]]
            if len(only) > _SHOWN:
                lines.append(f"  and {len(only) - _SHOWN} more, which --json lists")
    return "\n".join(lines)


def read_evaluation(content: bytes) -> list[Sample]:
    """Raises `ValueError`, naming the line."""
    samples, decoder = [], msgspec.json.Decoder(Sample)
    for number, line in enumerate(content.splitlines(), 1):
        try:
            if line.strip():
                samples.append(decoder.decode(line))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ValueError(f"line {number} is not one of an evaluation ({error})") from None
    return samples


def _read(file: Path) -> list[Sample]:
    try:
        samples = read_evaluation(file.read_bytes())
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}. Give a file that `tailrace eval --output` wrote") from None
    except ValueError as error:
        raise InputError(f"{file}: {error}") from None
    scored = any(response.reward is not None for sample in samples for response in sample.responses)
    if not scored or not all(sample.responses for sample in samples):
        raise InputError(f"{file} has no scored responses to compare")
    for sample in samples:  # an episode that never called the model is no sample
        sample.responses = [each for each in sample.responses if each.episode is None or each.episode.turns]
    return samples


def problem_of(sample: Sample) -> Hashable:
    """Return a key that is equal for rows that pose the same problem, in any run."""
    truth = msgspec.json.encode(sample.ground_truth, order="sorted")
    return sample.data_source, sample.prompt, truth, *sample.images


def _paired(before: list[Sample], after: list[Sample], first: Path, second: Path) -> tuple[list[Sample], list[Sample]]:
    """Put the second in the order of the first. Rows that pose the same problem are paired in their own order."""
    unpaired: dict[Hashable, list[Sample]] = defaultdict(list)
    for sample in reversed(after):
        unpaired[problem_of(sample)].append(sample)

    def refusal(sample: Sample, has: Path, lacks: Path) -> InputError:
        return InputError(
            f"{first} and {second} are of different prompts ({len(before)} and {len(after)}), so they cannot be "
            f"paired: row {sample.row} of {has}, {sample.prompt!r:.80}, is not in {lacks} with the same ground truth "
            "and data source"
        )

    partners = []
    for sample in before:
        if not (same := unpaired[problem_of(sample)]):
            raise refusal(sample, first, second)
        partners.append(same.pop())
    if left := [sample for same in unpaired.values() for sample in same]:
        raise refusal(left[0], second, first)
    return before, partners


def _scores(samples: Sequence[Sample]) -> list[float]:
    """An unscored response counts as 0, or as the lowest of the others if that is less."""
    rewards = [[response.reward for response in sample.responses] for sample in samples]
    floor = min(0.0, *(reward for own in rewards for reward in own if reward is not None))
    return [fmean(floor if reward is None else reward for reward in own) for own in rewards]


def is_solved(sample: Sample) -> bool:
    """A prompt is solved if a response has an `acc`, or else a score, of 1 or more."""

    def is_right(response: SampleResponse) -> bool:
        if response.reward is None or response.imputed:
            return False
        return response.extras.get("acc", response.extras.get("score", response.reward)) >= 1

    return any(map(is_right, sample.responses))
