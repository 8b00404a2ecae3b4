"""The rollout engine: token ids in, sampled responses out, each token with its log-probability and version."""
