"""The settings of the model and the data that a run begins with."""

from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
)

from tailrace.config.settings.fields import Amount, Count, DataEntries, Location, Positive, Section, Whole, listed


class ModelSettings(Section):
    path: Location = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A Hugging Face hub name or a model's folder; or a run directory, a checkpoint or a peft adapter to go on from."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Precision of the arithmetic; `auto` is bfloat16 where the device is fast at it. Updates are always float32."""
    trust_remote_code: bool = False
    """Run the Python files that come with a model or a teacher whose architecture transformers does not have."""
    train_vision: bool = False
    """Train the vision tower too. The trainer then encodes each image again, with gradients."""


class LoraSettings(Section):
    rank: Whole = 0
    """Train adapters of this rank, and leave the model's own weights as they are; 0 trains them all."""
    alpha: Positive = 32.0
    """An adapter's output is scaled by `alpha` / `rank`."""
    targets: Annotated[list[str], BeforeValidator(listed)] = []
    """The linear layers that get one, such as `[q_proj, v_proj]`. By default, all but the output head."""


class DataSettings(Section):
    train: DataEntries = []
    """Training prompts: a file, folder, glob or hub data set, or from Python rows or a table; or a list of them."""
    weights: Annotated[list[Amount], BeforeValidator(listed)] = []
    """Each entry of `data.train` gives prompts in proportion to its weight. By default, to its number of rows."""
    val: DataEntries = []
    """Validation prompts, in the same forms."""
    prompt_key: Annotated[list[str], BeforeValidator(listed), Field(min_length=1)] = ["prompt"]
    """The column that holds the prompt. Of a list, each row uses the first that it has."""
    completion_key: str = "completion"
    """With `algorithm=sft`, the column that holds what the model should write after the prompt."""
    answer_key: str = "answer"
    """The column that holds the ground truth, in files that are not in verl's layout."""
    max_prompt_tokens: Count = 1024
    """Prompts that are longer, chat template included, are skipped and counted."""
    max_val_prompts: Count | None = None
    """Validate on this many prompts only, evenly spaced over `data.val`."""
    shuffle: bool = True
    """Take each epoch's prompts in a new random order, not in the order of the files."""
    system_prompt: str | None = None
    """A system message for the prompts that have none."""
    template_options: dict[str, Any] = {}
    """Arguments for the chat template, such as `enable_thinking` or `tools`."""
    processor_options: dict[str, Any] = {}
    """Arguments for a vision model's processor, such as `do_image_splitting` or `max_pixels`."""
