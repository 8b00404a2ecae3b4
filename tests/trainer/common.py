import itertools
import random

import torch

from tailrace.config import load_settings
from tailrace.group import Group, Prompt, Response
from tailrace.trainer.policy import Policy
from tailrace.trainer.step import Trainer
from tests import tiny

REWARDS = [[1, 0, 0.5, 0], [1, None, 0, 0], [1, 1, 1, 1], [0, 1, 0, 2]]


def make_trainer(folder, *words, dtype=torch.float32, terms=None):
    settings = load_settings(*words)
    return Trainer(Policy(tiny.ours(folder), dtype, settings), settings, terms)


def make_group(prompt, responses, logprobs, rewards):
    """A negative id stands for a token that a tool wrote."""
    group = Group(Prompt(0, list(prompt)), [Response(reward=reward) for reward in rewards])
    root = group.add_segment(torch.tensor(prompt))
    for index, tokens in enumerate(responses):
        parent = root
        for sampled, run in itertools.groupby(tokens, lambda token: token >= 0):
            parent = group.add_segment(torch.tensor(list(run)).abs(), parent, index if sampled else None)
    group.per_token["rollout_logprobs"] = torch.cat([torch.as_tensor(own).detach() for own in logprobs])
    return group


def stale_groups(folder, temperature=1.0, lag=0.7):
    """Recorded log-probabilities far enough from the model's for every kind of clipping to occur, and tool output."""
    reference, groups, noise = tiny.reference(folder), [], torch.Generator().manual_seed(0)
    for n, rewards in enumerate(REWARDS):
        prompt, responses, recorded = [1, tiny.EOS, *tiny.tokens(3 * n, n)], [], []
        for k in range(4):
            tokens = [*tiny.tokens((5 * k + 3 * n) % 11, 10 * n + k), tiny.EOS]
            own = torch.tensor([k < 2 or len(tokens) < 6 or place not in (0, 3, 4) for place in range(len(tokens))])
            exact = tiny.reference_logprobs(reference, prompt, tokens, temperature)[own]
            responses.append(torch.where(own, torch.tensor(tokens), -torch.tensor(tokens)).tolist())
            recorded.append(exact + lag * torch.randn(len(exact), generator=noise))
        groups.append(make_group(prompt, responses, recorded, rewards))
    return groups


def make_tree(shapes, rewards, seed=0):
    """`shapes` has each segment's length, parent and response. The sampler's log-probabilities are made up."""
    group = Group(Prompt(0, []), [Response(reward=reward) for reward in rewards])
    for index, (length, parent, response) in enumerate(shapes):
        group.add_segment(torch.tensor(tiny.tokens(length, 1000 * seed + index)), parent, response)
    noise = torch.randn(sum(group.loss_lengths()), generator=torch.Generator().manual_seed(seed))
    group.per_token["rollout_logprobs"] = 0.5 * noise - 4.3
    return group


def random_tree(seed):
    """A forest, in which any segment may follow any other: one response's may even be the context of another's.

    The first three responses have a token and a score. The fourth may lack either.
    """
    rng = random.Random(seed)
    owners = [0, 1, 2, *rng.choices([None, None, 0, 1, 2, 3], k=rng.randint(0, 10))]
    rng.shuffle(owners)
    shapes = [(rng.randint(1, 6), None, None)]
    for owner in owners:
        parents = [len(shapes) - 1, rng.randrange(len(shapes))] + ([None] if owner is None else [])
        shapes.append((rng.choice([1, 1, 2, 3, 7]), rng.choice(parents), owner))
    return make_tree(shapes, [rng.random(), rng.random(), rng.random(), rng.choice([None, 0.5])], seed)


def backward(trainer, groups, *peers):
    """A step whose gradient is kept, and not applied -> the metrics, and the gradients by name."""
    optimizer = trainer.policy.optimizer
    optimizer.step = lambda *_: 0.0
    return trainer.step(groups, 0, *peers), {name: master.grad for name, master in optimizer.masters.items()}
