"""vLLM as a rollout engine. Only `plugins` needs vLLM in order to be imported."""
