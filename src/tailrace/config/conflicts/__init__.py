"""Settings that are each valid, and are refused together: they contradict each other, or one can have no effect."""

from tailrace.config.conflicts import contradictions, ineffective
from tailrace.config.settings import Settings


def training_conflicts(settings: Settings) -> list[str]:
    """Return the contradictions first, since settling one often brings other settings into effect."""
    return contradictions.in_training(settings) or list(ineffective.in_training(settings).values())


def evaluation_conflicts(settings: Settings) -> list[str]:
    return contradictions.in_evaluation(settings) or list(ineffective.in_evaluation(settings).values())
