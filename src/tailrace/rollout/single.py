"""The source for responses of one turn."""

from dataclasses import dataclass, replace

from tailrace.engine.interface import Request
from tailrace.group import Group, Prompt
from tailrace.rollout.source import Generate, together
from tailrace.rollout.trajectory import Trajectory, as_group


@dataclass(frozen=True)
class SingleTurnSource:
    request: Request
    """What every request has in common: all but its tokens and its seed."""
    group_size: int

    async def rollout(self, prompt: Prompt, generate: Generate, seed: str, version: int) -> Group:
        async def respond(index: int) -> Trajectory:
            trajectory = Trajectory()
            trajectory.add_turn(await generate(replace(self.request, tokens=prompt.tokens, seed=f"{seed}/{index}")))
            return trajectory

        trajectories = await together(respond(index) for index in range(self.group_size))
        return as_group(prompt, prompt.tokens, trajectories)

    def close(self, deadline_s: float) -> None:
        """It holds nothing open."""
