"""Ways to use torch.distributed, each of which must give on three ranks what it gives on Gloo."""

import copy
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as dcp
import torch.distributed.nn.functional as differentiable
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

SIZE = 3
MINUTE = timedelta(minutes=1)
USES = []


def use(function):
    USES.append(function)
    return function


def own(count=2):
    return torch.arange(count) + 10.0 * dist.get_rank()


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 6))


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


@use
def resizing_afterwards(rank, folder):
    tensors = [own(), own(), own(2 * SIZE), own(), own(70_000), own(), own(SIZE), own(SIZE), own()]
    dist.all_reduce(tensors[0])
    dist.broadcast(tensors[1], 0)
    dist.all_gather_into_tensor(tensors[2], tensors[3])
    dist.all_reduce(tensors[4])
    dist.reduce_scatter_tensor(tensors[5], tensors[2])
    dist.all_to_all_single(tensors[6], tensors[7])
    if rank < 2:
        (dist.send if rank else dist.recv)(tensors[8], 1 - rank)
    return [tensor.resize_(100_000)[:2].clone() for tensor in tensors]


@use
def the_methods_of_work(rank, folder):
    barrier, work = dist.barrier(async_op=True), dist.all_reduce(own(), async_op=True)
    found = [barrier.wait(MINUTE), work.wait(timeout=MINUTE), work.is_completed(), work.is_success()]
    if torch.__version__ >= "2.13":  # before that, Gloo's own raises TypeError
        found.append(work.exception())
    return found, work.result(), work.get_future().then(lambda future: 2 * future.value()[0]).wait()


@use
def a_collective_goes_on_in_the_background(rank, folder):
    """The others begin only once rank 0 has seen its wait time out."""
    found = []
    if rank:
        dist.recv(own(), 0)
    work = dist.all_reduce(tensor := own(), async_op=True)
    if rank == 0:
        found.append(work.is_completed())
        try:
            work.wait(timedelta(milliseconds=10))
        except RuntimeError:
            found.append("timed out")
        for other in (1, 2):
            dist.send(own(), other)
    work.wait()
    return found, tensor


@use
def collectives_keep_their_order(rank, folder):
    tensors = [own(count) for count in range(1, 7)]
    works = [dist.all_reduce(tensor, async_op=place != 3) for place, tensor in enumerate(tensors)]
    for work in filter(None, reversed(works)):
        work.wait()
    return tensors


@use
def tags_in_another_order(rank, folder):
    tensors = [own() + tag for tag in range(3)]
    if rank == 0:
        for work in [dist.isend(tensors[tag], 1, tag=tag) for tag in (0, 1, 2)]:
            work.wait()
    elif rank == 1:
        for tag in (2, 0, 1):
            dist.recv(tensors[tag], 0, tag=tag)
    return tensors


@use
def receiving_from_any_rank(rank, folder):
    if rank:
        return dist.send(own(), 0)
    tensors = [own(), own()]
    return sorted((dist.recv(tensor), tensor.tolist()) for tensor in tensors)


@use
def messages_of_other_shapes(rank, folder):
    if rank == 0:
        for tensor in (own(6).view(2, 3), own(2), own(0)):
            dist.send(tensor, 1)
        dist.send_object_list([{"a": 1}, "b"], 1)
    elif rank == 1:
        tensors, objects = [own(6), own(4), own(0)], [None, None]
        for tensor in tensors:
            dist.recv(tensor, 0)
        dist.recv_object_list(objects, 0)
        return tensors, objects
    return None


@use
def every_reduction(rank, folder):
    found = []
    for name in ("SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"):
        for dtype in (torch.int64, torch.uint8, *[torch.bfloat16, torch.float64] * (name[0] != "B")):
            found.append(torch.tensor([rank + 1, 6 - rank], dtype=dtype))
            dist.all_reduce(found[-1], getattr(dist.ReduceOp, name))
    for tensor in (torch.tensor([rank == 1, False]), own() * 1j, own(0), own()[0], own().requires_grad_()):
        dist.all_reduce(tensor)
        found.append(tensor.detach())
    return found


@use
def inference_mode(rank, folder):
    with torch.inference_mode():
        dist.all_reduce(tensor := own().bfloat16(), async_op=True).wait()
        if rank < 2:
            (dist.isend if rank else dist.irecv)(tensor[:1], 1 - rank).wait()
        return tensor.tolist()


@use
def coalescing(rank, folder):
    summed, managed, gathered = [own(), own(3)], [own(), own(3)], [[own(), own(3)] for _ in range(SIZE)]
    dist.all_reduce_coalesced(summed)
    dist.all_gather_coalesced(gathered, [own(), own(3)])
    with dist._coalescing_manager(async_ops=True) as manager:
        for tensor in managed:
            dist.all_reduce(tensor)
    manager.wait()
    return summed, managed, gathered


@use
def uneven_reduce_scatter(rank, folder):
    dist.reduce_scatter(output := own(rank + 1), [own(count + 1) for count in range(SIZE)])
    return output


@use
def objects(rank, folder):
    told, gathered, scattered = [rank], [None] * SIZE, [None]
    dist.broadcast_object_list(told, 2)
    dist.gather_object("x" * rank, gathered if rank == 1 else None, 1)
    dist.scatter_object_list(scattered, ["a", "bb", {}] if rank == 0 else None, 0)
    return told, gathered, scattered


@use
def groups(rank, folder):
    alone, _ = dist.new_subgroups(1)
    dist.all_reduce(tensor := own(), group=alone)
    named = dist.new_group(group_desc="all")
    named.allreduce(direct := own()).wait()
    named.allreduce([direct], dist.ReduceOp.MAX).wait()
    named.broadcast(direct, 1).wait()
    named.allgather([own() for _ in range(SIZE)], direct).wait()
    named.barrier().wait()
    found = tensor, direct, named.group_desc, named.rank(), named.size(), dist.get_process_group_ranks(alone)
    dist.destroy_process_group(named)
    return found


@use
def functional_collectives(rank, folder):
    world = dist.group.WORLD
    results = [
        functional.all_reduce(own(), "sum", world),
        functional.all_gather_tensor(own(), 0, world),
        functional.reduce_scatter_tensor(own(SIZE), "sum", 0, world),
        functional.all_to_all_single(own(SIZE), None, None, world),
        functional.broadcast(own(), 1, world),
        *functional.all_reduce_coalesced([own(), own(3)], "max", world),
    ]
    return [result + 0 for result in results]


@use
def differentiable_collectives(rank, folder):
    x = own().requires_grad_()
    (differentiable.all_reduce(x * x).sum() + differentiable.broadcast(x * 3, 1).sum()).backward()
    return x.grad


@use
def distributed_tensors(rank, folder):
    mesh = init_device_mesh("cpu", (1, SIZE), mesh_dim_names=("replica", "shard"))["shard"]
    rows = distribute_tensor(own(20).view(4, 5), mesh, [Shard(0)])
    total = type(rows).from_local(own(4), mesh, [Partial()])
    moved = [
        rows.redistribute(placements=[Shard(1)]),
        *(total.redistribute(placements=[to]) for to in (Replicate(), Shard(0))),
    ]
    return [each.to_local() + 0 for each in moved]


@use
def fully_sharded(rank, folder):
    model = fully_shard(network(), mesh=init_device_mesh("cpu", (SIZE,)))
    whole = {name: 2 * tensor for name, tensor in network().state_dict().items()} if rank == 0 else {}
    set_model_state_dict(model, whole, options=StateDictOptions(full_state_dict=True, broadcast_from_rank0=True))
    model(own(6) / 10).square().sum().backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0).full_tensor()
    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    return norm + 0, [each.full_tensor() + 0 for each in gradients(model)], {k: v + 0 for k, v in state.items()}


def tensor_parallel_network():
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return parallelize_module(network(), init_device_mesh("cpu", (SIZE,)), plan)


@use
def tensor_parallel(rank, folder):
    return tensor_parallel_network()(torch.ones(2, 6)).detach() + 0


@use
def checkpoints(rank, folder):
    state = {"rows": distribute_tensor(own(7), init_device_mesh("cpu", (SIZE,)), [Shard(0)]), "step": torch.tensor(3)}
    dcp.save(state, checkpoint_id=folder / "now")
    dcp.async_save(state, checkpoint_id=folder / "later").result()
    found = []
    for name in ("now", "later"):
        dcp.load(loaded := {key: torch.zeros_like(value) for key, value in state.items()}, checkpoint_id=folder / name)
        found += [loaded["rows"].to_local(), loaded["step"]]
    return found


@use
def hooks_of_data_parallel(rank, folder):
    found = []
    power = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
    for state, hook in ((None, default_hooks.allreduce_hook), (power, powerSGD_hook.powerSGD_hook)):
        model = DistributedDataParallel(network(), gradient_as_bucket_view=True)
        model.register_comm_hook(state, hook)
        for _ in range(3):
            model(own(6) / 10).square().sum().backward()
        found.append(copy.deepcopy(gradients(model)))
    return found


@use
def uneven_inputs_and_a_sharded_optimizer(rank, folder):
    from torch.distributed.optim import ZeroRedundancyOptimizer  # slow to import

    model = DistributedDataParallel(network())
    with model.join():
        for _ in range(rank + 1):
            model(own(6) / 10).sum().backward()
    model.zero_grad()
    model(own(6) / 10).sum().backward()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
    optimizer.step()
    optimizer.consolidate_state_dict()
    return [parameter.detach() for parameter in model.parameters()]


@use
def sparse_gradients(rank, folder):
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Embedding(9, 2, sparse=True))
    model(torch.tensor([rank, 5, 5])).square().sum().backward()
    total = model.module.weight.grad.coalesce()
    return total.indices(), total.values()
