"""A group whose responses are chains, as the trainer packs it."""

import torch

from tailrace import group as record
from tailrace.trainer.batches import Group, Response, hand_out


def as_paths(group: record.Group) -> Group:
    responses = []
    for response, own in zip(group.responses, group.loss_segments(), strict=True):
        segments = [group.segments[index] for index in group.path(own[-1])[1:]]
        loss_mask = torch.cat([torch.full([len(each.tokens)], each.response is not None) for each in segments])
        responses.append(Response(torch.cat([each.tokens for each in segments]), loss_mask, response.reward))
    for name, values in group.per_token.items():
        hand_out(responses, name, values)
    return Group(group.segments[0].tokens, responses)
