import numpy as np
import pytest
from jaxinfer_convert.tensor import PAD

from jaxinfer.layers.sharding import split_heads


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (32, 8), (48, 16), (28, 4), (8, 1), (5, 5)])
def test_every_query_head_is_held_once_and_beside_its_kv_head(heads, kv_heads):
    for shards in range(1, 70):
        queries, keys = split_heads(heads, kv_heads, shards)
        real = queries.rows != PAD
        assert sorted(queries.rows[real]) == list(range(heads))
        read = np.repeat(keys.rows, queries.local // keys.local, axis=1)  # as the attention kernels pair them
        np.testing.assert_array_equal(read[real], queries.rows[real] // (heads // kv_heads))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "shards", "local"), [(32, 8, 4, (8, 2)), (32, 4, 8, (4, 1)), (48, 16, 64, (1, 1))]
)
def test_no_shard_holds_more_heads_than_it_must(heads, kv_heads, shards, local):
    assert tuple(split.local for split in split_heads(heads, kv_heads, shards)) == local
