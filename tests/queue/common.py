import time

import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict


def rows(**fields):
    return TensorDict({name: torch.tensor(list(values)) for name, values in fields.items()}).auto_batch_size_(1)


def kibibytes(count, size=1, value=1):
    """`size` rows of that many KiB each, no two alike."""
    content = torch.full((size, count << 10), value, dtype=torch.uint8)
    content[:, -1] = torch.arange(size)
    return TensorDict({"x": content}, [size])


def jagged(*rows):
    return torch.nested.as_nested_tensor(list(rows), layout=torch.jagged)


def stack(*rows):
    return NonTensorStack(*map(NonTensorData, rows))


def take(client, size=1, fields=("x",), task="t", timeout_s=30, **options):
    return client.get_meta(fields, size, "p", task_name=task, timeout_s=timeout_s, **options)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return result


def limit_silence(backend, seconds):
    backend._settings = backend._settings.model_copy(update={"unit_timeout_s": seconds})


def waiting(client, count=1):
    eventually(lambda: client.get_stats()["waiting"] == count)
