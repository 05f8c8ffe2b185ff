"""Look at a decoder's parameters without an engine, and so without compiling anything."""

import jax
import numpy as np
from flax import nnx
from jax.sharding import AbstractMesh

from jaxinfer.kernels import Kernels
from jaxinfer.models import Decoder, abstract_weights, open_weights, read_config
from jaxinfer.models.quantization import with_quantizer


def build(folder, ep=1, tp=1, dtype=np.float32, abstract=False, quantize=None, quantize_skip=(), kv_cache_dtype="auto"):
    config = with_quantizer(read_config(folder), quantize, quantize_skip)
    weights = abstract_weights(config) if abstract else open_weights(folder, config)
    kernels = Kernels.select("auto", jax.devices()[0], dtype).with_cache(kv_cache_dtype)
    return Decoder(config, weights, AbstractMesh((ep, tp), ("expert", "tensor")), kernels)


def lazy_params(model):
    leaves = jax.tree.leaves_with_path(nnx.to_pure_dict(nnx.state(model)))
    return {jax.tree_util.keystr(path, simple=True, separator="."): lazy for path, lazy in leaves}


def loaded(module):
    graph, state = nnx.split(module)
    return nnx.merge(graph, jax.tree.map(lambda lazy: jax.numpy.asarray(lazy.read()), state))


def assert_same_params(folder, other, ep=1, tp=1, **options):
    """`options` apply to `other` alone."""
    ours, theirs = lazy_params(build(folder, ep, tp)), lazy_params(build(other, ep, tp, **options))
    assert ours.keys() == theirs.keys()
    for name, lazy in ours.items():
        np.testing.assert_array_equal(lazy.read(), theirs[name].read(), err_msg=name)
