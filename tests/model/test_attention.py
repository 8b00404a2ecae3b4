import pytest
import torch

from tailrace.engine.builtin.cache import CachedLayout
from tailrace.engine.builtin.scheduler import Scheduler
from tailrace.engine.builtin.storage import Storage
from tailrace.group import Segment
from tailrace.model.attention import attention
from tailrace.model.packed import PackedLayout
from tests import tiny

LENGTH = 10

pytestmark = pytest.mark.usefixtures("kernels")


def training(window):
    yield range(LENGTH), PackedLayout([Segment(torch.ones(6)), Segment(torch.ones(LENGTH - 5), 0)], tiny.CPU)


def rollout(window):
    """A prompt in two chunks, then decoding."""
    scheduler = Scheduler({window: 32}, max_running=1, prefill_tokens=3)
    cache = Storage(tiny.CPU, [(torch.full((32, 2, 1, LENGTH), torch.nan), True)], [])
    response, _ = (scheduler.add([1] * 6) for _ in range(2))
    for _ in range(6):
        if not response.parent.pending:
            response.tokens.append(1)
        layout = CachedLayout(scheduler.schedule(), cache)
        yield layout.positions.tolist(), layout
        scheduler.slide(layout.work)


@pytest.mark.parametrize("path", [training, rollout])
@pytest.mark.parametrize("window", [None, 4])
def test_the_output_buffer_is_filled_in_place_with_what_each_position_sees(path, window):
    """With equal scores and one-hot values, a row of the result lists the positions that it attended to."""
    seen = {}
    for positions, layout in path(window):
        count = len(positions)
        padded = torch.cat([torch.eye(LENGTH)[list(positions)], torch.full((2, LENGTH), torch.nan)])[None, None]
        output = torch.full((count + 2, 1, LENGTH), 7.0)
        result, _ = attention(
            None, padded * 0, padded, padded, layout=layout, scaling=1.0, sliding_window=window, output=output
        )
        assert result is output
        assert (output[count:] == 7).all()
        seen |= dict(zip(positions, output[:count, 0], strict=True))
    assert seen[9].nonzero().flatten().tolist() == ([6, 7, 8, 9] if window else list(range(10)))
    for position in range(LENGTH):
        first = max(0, position - window + 1) if window else 0
        torch.testing.assert_close(seen[position], torch.eye(LENGTH)[first : position + 1].mean(0))
