"""The source for responses of one turn."""

from dataclasses import dataclass, replace

from tailrace.engine.interface import Request
from tailrace.group import Group, Prompt
from tailrace.rollout.source import Generate, as_greedy, together
from tailrace.rollout.trajectory import Trajectory, as_group


@dataclass(frozen=True)
class SingleTurnSource:
    request: Request
    """What every request has in common: all but its tokens and its seed."""
    group_size: int
    with_greedy: bool = False
    """Whether a greedy response follows the sampled ones."""

    async def rollout(self, prompt: Prompt, generate: Generate, seed: str, version: int) -> Group:
        async def respond(index: int) -> Trajectory:
            trajectory = Trajectory(greedy=index == self.group_size)
            request = as_greedy(self.request) if trajectory.greedy else self.request
            trajectory.add_turn(await generate(replace(request, tokens=prompt.tokens, seed=f"{seed}/{index}")))
            return trajectory

        trajectories = await together(respond(index) for index in range(self.group_size + int(self.with_greedy)))
        return as_group(prompt, prompt.tokens, trajectories)

    def close(self, deadline_s: float) -> None:
        """It holds nothing open."""
