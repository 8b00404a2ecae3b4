import itertools
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import torch

from tailrace.comm import Evicted, Group

processes = multiprocessing.get_context("forkserver")
# All that the modules of its targets import, which would take each process seconds.
processes.set_forkserver_preload(
    ["pytest", "tests.comm.common", "tests.comm.uses", "tests.queue.common", "tests.trainer.common"]
)
_names = itertools.count()


def together(function, *arguments):
    """Each call in a thread of its own -> the results, with an exception in place of any that raised."""
    with ThreadPoolExecutor(len(arguments[0])) as threads:
        futures = [threads.submit(function, *each) for each in zip(*arguments, strict=True)]
        return [future.exception() or future.result() for future in futures]


def found(address, size, name=None, **options):
    name, options = name or f"group {next(_names)}", {"timeout_s": 60} | options
    return together(lambda rank: Group(address, name, rank, size, **options), range(size))


def obey(pipe, address, rank, size, options):
    """A rank that calls its group's methods when it is told to, and sends back the result and the arguments."""
    group = Group(address, "g", rank, size, timeout_s=60, **options)
    pipe.send("joined")
    while True:
        method, values, *rest = pipe.recv()
        tensors = [] if values is None else [torch.tensor(values)]
        try:
            pipe.send((getattr(group, method)(*tensors, *rest), *(tensor.tolist() for tensor in tensors)))
        except Exception as error:
            pipe.send(error)


def churn(pipe, address, rank, size, options):
    """All-reduces until one is told to stop and only two remain, and sends what each gave.

    Every result must be whole for its members.
    """
    group, history = Group(address, "g", rank, size, timeout_s=60, **options), []
    pipe.send("joined")
    try:
        for turn in itertools.count():
            tensor = torch.full((70_001 if turn % 2 else 5,), 2.0**rank + 64 * (turn % 100))
            tensor[0] = pipe.poll()
            members = group.all_reduce(tensor)
            assert tensor[1:].eq(sum(2.0**other + 64 * (turn % 100) for other in members)).all()
            history.append(members)
            if tensor[0] and len(members) == 2:
                break
    except Evicted:
        history = "evicted"
    pipe.send(history)
