"""Prompt files in, tokenised prompts out: locations -> files -> layout -> template -> prompts -> stream."""

from tailrace.data.prompts import PromptSet
from tailrace.data.stream import Position, PromptStream

__all__ = ["Position", "PromptSet", "PromptStream"]
