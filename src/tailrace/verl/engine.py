"""Which engine generates the responses, and the arguments that go to vLLM."""

from typing import Any

from tailrace.verl.inputs import has_images
from tailrace.verl.keys import ROLLOUT
from tailrace.verl.launch import Launch

SPLIT = f"{ROLLOUT}.tensor_model_parallel_size"
_ARGUMENTS = f"{ROLLOUT}.engine_kwargs.vllm"

# Arguments that would change the responses, with the values at which they do not.
_CHANGING: dict[str, tuple[Any, ...]] = {
    "dtype": ("auto", "bfloat16"),
    "kv_cache_dtype": ("auto", "bfloat16"),
    "logprobs_mode": ("processed_logprobs",),
    **dict.fromkeys(
        ("model", "quantization", "hf_overrides", "rope_scaling", "override_generation_config", "logits_processors"),
        ({}, []),
    ),
}
_WITHHELD = {
    "Tailrace decides this argument itself": """
        async_scheduling tensor_parallel_size pipeline_parallel_size data_parallel_size distributed_executor_backend
        stream_interval speculative_config kv_transfer_config kv_offloading_size generation_config skip_tokenizer_init
        worker_extension_cls load_format enable_lora enable_sleep_mode enable_chunked_prefill max_num_seqs
        max_model_len gpu_memory_utilization swap_space language_model_only
    """,
    "vLLM gets tokens from Tailrace, with no server, parser or image processor in between": """
        enable_auto_tool_choice tool_call_parser reasoning_parser chat_template disable_log_requests
        disable_mm_preprocessor_cache mm_processor_cache_gb mm_processor_kwargs limit_mm_per_prompt
    """,
}


def map_engine(launch: Launch) -> None:
    name, eager = f"{ROLLOUT}.name", f"{ROLLOUT}.enforce_eager"
    if cause := _why_not_vllm(launch, name):
        launch.skip(f"the built-in engine generates the responses, each on one device, {cause}", name, SPLIT, eager)
        return
    launch.copy("rollout.engine", name)
    if SPLIT in launch:
        launch.put("rollout.tensor_parallel", launch.count(SPLIT), SPLIT)
    if launch[eager]:
        launch.copy("rollout.vllm.enforce_eager", eager)
    launch.skip("that is vLLM's default", eager)
    for key in launch.matching(f"{_ARGUMENTS}.*"):
        _argument(launch, key)


def _why_not_vllm(launch: Launch, name: str) -> str:
    if launch[name] != "vllm":
        return f"unless {name} is vllm"
    if has_images(launch):
        return "since vLLM is not given images"
    if "algorithm.routing_replay" in launch.settings:
        return "since routing replay needs the experts that it chose"
    return ""


def _argument(launch: Launch, key: str) -> None:
    name, dot, rest = key.removeprefix(f"{_ARGUMENTS}.").partition(".")
    name = name.replace("-", "_")  # verl hands them to vLLM's command line, which takes both
    if launch[key] is None:
        launch.skip("verl leaves out an argument that is null", key)
    elif name in _CHANGING:
        if launch[key] not in _CHANGING[name]:
            launch.refuse(key, "the engine has to sample from the very model that is trained")
        launch.skip("it changes nothing", key)
    elif reason := next((reason for reason, names in _WITHHELD.items() if name in names.split()), None):
        launch.skip(reason, key)
    else:
        launch.copy(f"rollout.vllm.{name}{dot}{rest}", key, "vLLM checks it when the engine starts")
