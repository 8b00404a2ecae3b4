"""The rollout engine: token ids in, sampled answers out, each token with its log-probability and version."""
