"""Each check reports a symptom by itself. Here they become findings that agree with each other."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Finding:
    text: str
    warning: bool = True
    """Whether it harms what the model learns, and not only the pace."""
    kind: str = ""
    view: dict[str, str] = field(default_factory=dict)
    """The parameters of the explorer's view that has the responses to read. It is empty if there are none."""


@dataclass(frozen=True)
class Advice:
    text: str
    """An imperative clause, in lower case."""
    setting: str = ""
    direction: int = 0
    """1 if following it raises that setting, and -1 if it lowers it."""


def increase(setting: str, more: str = "") -> Advice:
    return Advice(f"raise {setting}{more}", setting, 1)


def decrease(setting: str, more: str = "") -> Advice:
    return Advice(f"lower {setting}{more}", setting, -1)


@dataclass(frozen=True)
class Symptom:
    kind: str
    facts: str
    """Whole sentences, with no advice in them."""
    advice: Sequence[Advice] = ()
    """Alternatives, the likeliest to help first."""
    view: dict[str, str] = field(default_factory=dict)
    warning: bool = True
    explains: Collection[str] = ()
    """The kinds of the symptoms that follow from this one, and whose own advice would then mislead."""


def reconcile(symptoms: Iterable[Symptom]) -> list[Finding]:
    """Leave out each symptom that an earlier one explains, and advice that would undo an earlier one's."""
    findings = []
    explained: set[str] = set()
    directions: dict[str, int] = {}
    for symptom in sorted(symptoms, key=lambda symptom: not symptom.warning):
        if symptom.kind in explained:
            continue
        explained.update(symptom.explains)
        ways = [
            way.text for way in symptom.advice if directions.setdefault(way.setting, way.direction) == way.direction
        ]
        advice = "; or ".join(ways)
        text = f"{symptom.facts} {advice[0].upper()}{advice[1:]}." if advice else symptom.facts
        findings.append(Finding(text, symptom.warning, symptom.kind, symptom.view))
    return findings
