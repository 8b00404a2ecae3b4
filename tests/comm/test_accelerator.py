import torch

from tailrace.comm import Group
from tailrace.device import KINDS, choose_device, device_count, is_cpu, set_device


def member(pipe, address, name, rank, kind):
    """Ranks take the devices in turn, so they share them unless there are three."""
    device, results = choose_device(kind), []
    if not is_cpu(device):
        set_device(device := torch.device(kind, rank % device_count(KINDS[kind])), repeatable=False)
    with Group(address, name, rank, 3, timeout_s=200) as group:
        for size, dtype in ((1, torch.int64), (1001, torch.bfloat16), (700_001, torch.float32)):
            own = torch.full((size,), rank + 1, dtype=dtype, device=device)
            group.all_reduce(total := own.clone())
            group.broadcast(sent := own.clone(), 1)
            group.all_gather(everyone := own.new_zeros(3, size), own)
            group.reduce_scatter(part := own.clone(), everyone * (rank + 1), "max")
            results.append([tensor.cpu().unique().tolist() for tensor in (total, sent, *everyone, part)])
        if rank:
            results.append((group.all_reduce(own), own.cpu().unique().tolist()))
    pipe.send(results)


def test_collectives_before_and_after_a_rank_leaves(device, address, spawn, request):
    ranks = [spawn(member, address, request.node.name, rank, device.type) for rank in range(3)]
    for rank, process in enumerate(ranks):
        whole = [[6], [2], [1], [2], [3], [3 * (rank + 1)]]
        assert process.pipe.recv() == [whole] * 3 + [((1, 2), [5])] * (rank > 0)
    for process in ranks:
        process.join(60)
