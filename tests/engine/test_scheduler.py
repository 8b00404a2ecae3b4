from hypothesis import given
from hypothesis import strategies as st

from tailrace.engine.builtin.scheduler import Scheduler, Sequence, slots_needed

GROUPS = st.lists(
    st.tuples(st.integers(1, 30), st.lists(st.integers(1, 40), min_size=1, max_size=4)), min_size=1, max_size=5
)


@given(
    GROUPS,
    st.sets(st.sampled_from([None, 1, 3, 8]), min_size=1),
    st.integers(0, 90),
    st.integers(1, 9),
    st.integers(1, 40),
)
def test_whatever_fits_finishes_and_no_slot_is_shared_or_lost(groups, windows, spare, max_running, prefill_tokens):
    capacities = {
        w: spare + max(slots_needed(w, prompt, max(responses)) for prompt, responses in groups) for w in windows
    }
    scheduler, lengths = Scheduler(capacities, max_running, prefill_tokens), {}
    for prompt_length, responses in groups:
        prompt = Sequence([0] * prompt_length)
        own = {Sequence([], prompt): length for length in responses}
        scheduler.sequences += [prompt, *own]
        lengths |= own

    for _ in range(10_000):
        if not lengths:
            break
        work = scheduler.schedule()
        assert work
        assert sum(sequence.prefix is not None for sequence, _ in work) <= max_running
        assert sum(count for sequence, count in work if not sequence.prefix or count > 1) <= prefill_tokens
        for window, pool in scheduler.pools.items():
            held = [slot for sequence in scheduler.sequences for slot in sequence.slots.get(window, [])]
            assert len(set(held)) == len(held) == pool.capacity - pool.free
            for sequence, count in work:
                assert len(sequence.slots[window]) == min(sequence.computed, count - 1 + (window or 99))
                if sequence.prefix:
                    assert len(sequence.prefix.slots[window]) == min(sequence.offset, (window or 99) - 1)
        scheduler.slide(work)
        for response in [response for response in lengths if not response.pending and not response.prefix.pending]:
            response.tokens.append(0)
            if len(response.tokens) == lengths[response]:
                del lengths[response]
                scheduler.remove(response)
                if all(other.prefix is not response.prefix for other in lengths):
                    scheduler.remove(response.prefix)
    assert not lengths
    assert {window: pool.free for window, pool in scheduler.pools.items()} == capacities
