"""`reward.judge`: a model behind an OpenAI-compatible endpoint, which scores by a rubric or ranks a group.

`prompts` says what it is asked, `verdicts` reads replies, `endpoint` gets a call through, and `scorer` joins them.
"""
