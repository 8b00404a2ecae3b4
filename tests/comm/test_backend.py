"""The backend "tailrace" under torch.distributed's own functions."""

import os
import signal
import subprocess
import sys
import traceback
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_flatten, tree_map_only

from tailrace.comm import Coordinator, RankLost
from tests.comm import uses
from tests.comm.uses import own


def member(pipe, job, backend, file, rank, size, environment):
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    try:
        dist.init_process_group(backend, f"file://{file}", rank=rank, world_size=size)
        result = job(rank, size)
        dist.destroy_process_group()
    except Exception:
        result = traceback.format_exc()
    pipe.send(result)


@pytest.fixture
def launch(spawn, tmp_path):
    def launch(job, backend, size=3, **environment):
        return [spawn(member, job, backend, tmp_path / backend, rank, size, environment) for rank in range(size)]

    return launch


def results(ranks):
    found = [rank.pipe.recv() for rank in ranks]
    tracebacks = [result for result in found if isinstance(result, str)]
    assert not tracebacks, "\n".join(tracebacks)
    return found


def every_function(rank, size):
    found = {}
    dist.broadcast(found.setdefault("broadcast", own()), 1)
    dist.all_reduce(found.setdefault("all_reduce", own()), dist.ReduceOp.MAX, async_op=True).wait()
    dist.reduce(total := own(), 2)
    found["reduce"] = total * (rank == 2)
    dist.all_gather(list(found.setdefault("all_gather", torch.zeros(size, 2))), own())
    dist.all_gather_into_tensor(found.setdefault("all_gather_into_tensor", torch.zeros(size * 2)), own())
    gathered = found.setdefault("gather", torch.zeros(size, 2))
    dist.gather(own(), list(gathered) if rank == 0 else None, 0)
    dist.scatter(found.setdefault("scatter", own()), list(own(2 * size).split(2)) if rank == 1 else None, 1)
    dist.reduce_scatter(found.setdefault("reduce_scatter", own()), list(own(2 * size).split(2)))
    dist.reduce_scatter_tensor(found.setdefault("reduce_scatter_tensor", own()), own(2 * size))
    dist.all_to_all_single(found.setdefault("all_to_all_single", own(size)), own(size))
    dist.all_to_all_single(found.setdefault("uneven", own(size * rank)), own(3), [rank] * size, [0, 1, 2])
    ring = [dist.P2POp(dist.isend, own(), (rank + 1) % size)]
    ring.append(dist.P2POp(dist.irecv, found.setdefault("ring", own()), (rank - 1) % size))
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    pair = dist.new_group([0, 2])
    if rank != 1:
        dist.all_reduce(found.setdefault("pair", own()), group=pair)
        (dist.send if rank else dist.recv)(found.setdefault("send", own()), 2 - rank)
    dist.all_gather_object(objects := [None] * size, {"rank": rank})
    dist.barrier()
    return {name: tensor.tolist() for name, tensor in found.items()}, objects


def test_every_function_gives_what_it_gives_on_gloo(launch):
    assert results(launch(every_function, "tailrace")) == results(launch(every_function, "gloo"))


def every_use(folder, rank, size):
    return {use.__name__: tree_map_only(torch.Tensor, torch.Tensor.tolist, use(rank, folder)) for use in uses.USES}


def test_what_is_built_on_those_functions_works_as_on_gloo(launch, tmp_path):
    ours, theirs = (results(launch(partial(every_use, tmp_path / f"on {name}"), name)) for name in ("tailrace", "gloo"))
    for name in theirs[0]:
        found, expected = (tree_flatten([rank[name] for rank in ranks])[0] for ranks in (ours, theirs))
        assert found == pytest.approx(expected, abs=1e-4), name


def train(rank, size):
    torch.manual_seed(rank)  # so the first weights have to be broadcast
    layers = [torch.nn.Linear(4, 300), torch.nn.BatchNorm1d(300), torch.nn.Tanh(), torch.nn.Linear(300, 1)]
    model = DistributedDataParallel(torch.nn.Sequential(*layers), bucket_cap_mb=0.001, find_unused_parameters=True)
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.01), []
    for _ in range(40):
        x = torch.randn(32, 4)
        losses.append((model(x)[:, 0] - x.sum(1)).square().mean())
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return losses[-1].item() / losses[0].item(), torch.nn.utils.parameters_to_vector(model.parameters()).tolist()


def test_stock_distributed_data_parallel_trains_as_it_does_on_gloo(launch):
    ours, theirs = (results(launch(train, backend)) for backend in ("tailrace", "gloo"))
    assert ours[0][1] == ours[1][1] == ours[2][1] == pytest.approx(theirs[0][1], abs=1e-5)
    assert ours[0][0] < 0.2


def lose_rank_0(rank, size):
    dist.barrier()
    if rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.all_reduce(tensor := torch.tensor(rank + 2.0), dist.ReduceOp.AVG)
    return tensor.item(), dist.group.WORLD.group.members


def test_with_a_coordinator_of_its_own_it_outlives_rank_0(launch):
    with Coordinator() as coordinator:
        ranks = launch(lose_rank_0, "tailrace", TAILRACE_COMM_ADDRESS=coordinator.address)
        assert results(ranks[1:]) == [(3.5, (1, 2))] * 2


def outcome(call):
    try:
        call()
    except RankLost as error:
        return "raises" if isinstance(error, RuntimeError) else "is no RuntimeError"
    return "goes on"


def lose_rank_2(rank, size):
    sharded = fully_shard(uses.network(), mesh=init_device_mesh("cpu", (size,)), reshard_after_forward=True)
    divided, replicas = uses.tensor_parallel_network(), [DistributedDataParallel(uses.network()) for _ in range(2)]
    replicas[1].register_comm_hook(None, default_hooks.allreduce_hook)
    sharded(own(6)).sum().backward()
    dist.barrier()
    if rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)

    def three():
        return [own() for _ in range(size)]

    whole = StateDictOptions(full_state_dict=True)
    raising = {
        "state dict": lambda: get_model_state_dict(sharded, options=whole),
        "FSDP2": lambda: sharded(own(6)),
        "tensor parallelism": lambda: divided(torch.ones(2, 6)) + 0,
        "all_gather": lambda: dist.all_gather(three(), own()),
        "in the background": lambda: dist.all_gather_into_tensor(own(6), own(), async_op=True).wait(),
        "all_gather_object": lambda: dist.all_gather_object([None] * size, rank),
        "gather": lambda: dist.gather(own(), None if rank else three(), 0),
        "reduce": lambda: dist.reduce(own(), 0),
        "reduce_scatter": lambda: dist.reduce_scatter(own(), three()),
        "reduce_scatter_tensor": lambda: dist.reduce_scatter_tensor(own(), own(6)),
        "all_to_all": lambda: dist.all_to_all(three(), three()),
        "all_to_all_single": lambda: dist.all_to_all_single(own(3), own(3)),
        "broadcast from it": lambda: dist.broadcast(own(), 2),
        "scatter from it": lambda: dist.scatter(own(), None, 2),
        "send": lambda: dist.send(own(), 2),
        "recv": lambda: dist.recv(own(), 2),
    }
    going_on = {
        "barrier": dist.barrier,
        "all_reduce": lambda: dist.all_reduce(own()),
        "broadcast": lambda: dist.broadcast(own(), 0),
        "scatter": lambda: dist.scatter(own(), None if rank else three(), 0),
        "from any rank": lambda: dist.send(own(), 0) if rank else dist.recv(own()),
        "DDP": lambda: [replicas[0](own(6)).sum().backward() for _ in range(2)],
        "DDP with a hook": lambda: [replicas[1](own(6)).sum().backward() for _ in range(2)],
    }
    outcomes = [{name: outcome(call) for name, call in calls.items()} for calls in (raising, going_on)]
    return *outcomes, [gradient.tolist() for model in replicas for gradient in uses.gradients(model)]


def test_a_result_that_lacks_a_ranks_part_raises_and_data_parallelism_goes_on(launch):
    first, second = results(launch(lose_rank_2, "tailrace")[:2])
    raising, going_on, _ = first
    assert raising == dict.fromkeys(raising, "raises") and going_on == dict.fromkeys(going_on, "goes on")
    assert first == second


def wrong_messages(rank, size):
    if rank == 0:
        for tensor in (own(3), own().int(), own()):
            dist.send(tensor, 1)
        return dist.barrier()  # once this rank has left, a receive from it fails and cannot time out
    for message in ("sent 3 elements to torch.float32", "another dtype"):
        with pytest.raises(ValueError, match=message):
            dist.recv(own(), 0)
    late = dist.irecv(own(), 0, tag=1)
    with pytest.raises(TimeoutError):
        late.wait(timedelta(milliseconds=1))
    dist.recv(tensor := own(), 0)
    dist.barrier()
    return tensor.tolist()


def test_a_message_that_does_not_fit_is_refused_and_the_next_arrives(launch):
    assert results(launch(wrong_messages, "tailrace", size=2))[1] == [0, 1]


def test_a_process_exits_cleanly_with_operations_that_will_never_end(tmp_path):
    program = f"""if True:
        import os, torch, torch.distributed as dist, tailrace.comm
        reader, writer = os.pipe()
        rank = int(os.fork() == 0)
        dist.init_process_group("tailrace", "file://{tmp_path}/store", rank=rank, world_size=2)
        if rank:
            os.close(writer)
            os.read(reader, 1)  # until rank 0 has exited
            os._exit(0)
        works = dist.barrier(async_op=True), dist.irecv(torch.ones(1), 1), dist.isend(torch.ones(1), 1)
    """
    subprocess.run([sys.executable, "-c", program], check=True)
