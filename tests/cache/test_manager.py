"""The cache manager by itself. `tests/engine/test_scheduler_model.py` has it under a scheduler."""

import random
from array import array

import pytest

from jaxinfer.cache.groups import CacheGroups
from jaxinfer.cache.keys import PrefixKeys
from jaxinfer.cache.manager import Allocation, CacheManager

PAGE = 4
GEMMA_3_27B = [None if layer % 6 == 5 else 1024 for layer in range(62)]


def allocation(tokens, images=()):
    return Allocation(PrefixKeys(array("i", tokens), PAGE, images))


def read(cache, tokens, images=()):
    """Compute a prompt, a page at a time, and finish. Returns how much of it was cached."""
    memory = allocation(tokens, images)
    cached = cache.match(memory, len(tokens) - 1)
    for start in range(cached, len(tokens), PAGE):
        end = min(start + PAGE, len(tokens))
        assert cache.reserve(memory, start, end, len(tokens))
        cache.commit(memory, end)
    cache.release(memory)
    return cached


def manager(windows, blocks):
    return CacheManager(CacheGroups.of(windows), blocks, PAGE, slots=2, prefix_cache=True)


@pytest.mark.parametrize(
    ("windows", "pools", "tables"),
    [([None] * 32, 32, 1), ([4096] * 32, 32, 1), ([128, None] * 18, 18, 2), (GEMMA_3_27B, 5, 13), ([None, 8, 8], 1, 3)],
)
def test_each_layer_has_a_place_of_its_own_and_a_table_serves_one_window(windows, pools, tables):
    groups = CacheGroups.of(windows)
    assert (groups.pools, groups.tables) == (pools, tables)
    assert len(set(groups.placements)) == len(windows)
    window_of_table = [group.window for group in groups.groups for _ in range(group.tables)]
    assert [window_of_table[place.table] for place in groups.placements] == windows


def test_the_least_recently_used_prefix_is_evicted_first():
    cache = manager([None], blocks=5)
    assert [read(cache, [token] * 9) for token in (1, 2, 1, 3, 1, 2)] == [0, 0, 8, 0, 8, 0]


def test_a_prefix_is_evicted_from_its_end():
    cache = manager([None], blocks=4)
    assert [read(cache, prompt) for prompt in ([1] * 13, [2] * 5, [1] * 13)] == [0, 0, 8]


def test_a_draft_model_has_read_a_cached_prefix_only_until_its_pages_are_used_again():
    cache = manager([None], blocks=3)

    def already_drafted(tokens, then_reads):
        memory = allocation(tokens)
        cached = cache.match(memory, len(tokens) - 1)
        assert cache.reserve(memory, cached, len(tokens), len(tokens))
        cache.commit(memory, len(tokens))
        found = cache.share_drafted(memory, 0)
        cache.share_drafted(memory, then_reads)
        cache.release(memory)
        return found

    turns = [([1] * 9, 5), ([1] * 9, 9), ([1] * 9, 0), ([2] * 9, 0), ([1] * 9, 0)]
    assert [already_drafted(*turn) for turn in turns] == [0, 4, 8, 0, 0]


def test_an_image_is_part_of_the_key_from_its_first_page_on():
    cache = manager([None], blocks=64)
    assert [read(cache, [0] * 17, [(9, pixels)]) for pixels in (b"cat", b"dog", b"cat")] == [0, 8, 16]


def test_pages_that_left_the_window_serve_a_shorter_prefix_until_they_are_evicted():
    roomy, tight = manager([5, None], blocks=64), manager([5, None], blocks=14)
    for cache in (roomy, tight):
        read(cache, range(40))
    assert [read(cache, range(41)) for cache in (roomy, tight)] == [40, 40]
    assert [read(cache, range(13)) for cache in (roomy, tight)] == [12, 0]


@pytest.mark.parametrize("windows", [[None, 1], [None, 5], [None, 6], [9], [4, 13, None]])
def test_a_match_is_the_longest_prefix_whose_next_token_sees_only_cached_pages(windows):
    rng, tokens, matches = random.Random(0), range(12 * PAGE), set()
    for _ in range(200):
        cache, memory = manager(windows, blocks=64), allocation(tokens)
        cached = {(group, page) for group in range(len(windows)) for page in range(12) if rng.random() < 0.85}
        for group, page in cached:
            cache._pool.publish(cache._pool.acquire(1), (group, memory.keys[page]))
        usable = [
            length
            for length in range(0, len(tokens), PAGE)
            if all(
                (group, position // PAGE) in cached
                for group, window in enumerate(windows)
                for position in range(length)
                if window is None or length - position < window
            )
        ]
        assert cache.match(memory, len(tokens) - 1) == max(usable)
        matches.add(max(usable))
    assert len(matches) > 5


@pytest.mark.parametrize("window", [1, PAGE, PAGE + 3])
@pytest.mark.parametrize("chunk", [1, 3, PAGE + 1])
def test_the_blocks_promised_for_a_window_are_enough_wherever_a_chunk_falls(window, chunk):
    length = 40 * chunk
    cache = manager([window], CacheGroups.of([window]).blocks_for(length, PAGE, chunk))
    memory = allocation(range(length))
    assert all(cache.reserve(memory, start, start + chunk, length) for start in range(0, length, chunk))


def test_a_refused_start_keeps_nothing():
    cache = manager([None], blocks=4)
    read(cache, range(9))
    memory = allocation(range(17))
    assert not cache.reserve(memory, cache.match(memory, 16), 12, 17)
    assert (cache.free_slots, cache.use, cache.table_updates()) == (2, 0, ({}, [], (), ()))
