"""A rollout engine for tunix. It needs `google-tunix`, so nothing else imports it. See docs/training.md."""

import hashlib
import itertools
import re
from collections import defaultdict
from os import PathLike
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from tunix.rl.rollout.base_rollout import BaseRollout, RolloutConfig, RolloutOutput

from jaxinfer.errors import InvalidOption, InvalidRequest
from jaxinfer.llm import LLM
from jaxinfer.sampling import FIELDS, SamplingParams

_LAYER = r"layers\.(\d+)\."
_NAMES = (  # tunix's path, the checkpoint's name, and for a matrix stored [in..., out...], how many axes are `in`
    (r"embedder\.input_embedding", "model.embed_tokens.weight", 0),
    (_LAYER + r"attn\.([qkv])_proj\.w", r"model.layers.\1.self_attn.\2_proj.weight", 1),
    (_LAYER + r"attn\.([qkv])_bias", r"model.layers.\1.self_attn.\2_proj.bias", 0),
    (_LAYER + r"attn\.([qk])_norm\.w", r"model.layers.\1.self_attn.\2_norm.weight", 0),
    (_LAYER + r"attn\.o_proj\.w", r"model.layers.\1.self_attn.o_proj.weight", 2),
    (_LAYER + r"mlp\.(gate|up|down)_proj\.kernel", r"model.layers.\1.mlp.\2_proj.weight", 1),
    (_LAYER + r"(input|post_attention)_layernorm\.w", r"model.layers.\1.\2_layernorm.weight", 0),
    (r"final_norm\.w", "model.norm.weight", 0),
    (r"lm_head\.w", "lm_head.weight", 1),
)
_PLAIN = SamplingParams(  # every field that a generation_config.json could set
    **{field.name: field.default for field in FIELDS if field.flags}
).replace(samplers=["temperature", "top_k", "top_p"], ignore_eos=True)


class Rollout(BaseRollout):
    """Give `functools.partial(Rollout, model, **options)` as `ClusterConfig.rollout_engine`.

    `model` and `options` are as for `LLM`, and the model must be the actor's. tunix passes the other arguments.
    """

    def __init__(
        self,
        model: str | PathLike[str],
        *,
        rollout_actor: nnx.Module,
        tokenizer: Any,
        mesh: jax.sharding.Mesh,
        rollout_config: RolloutConfig,
        **options: Any,
    ) -> None:
        weights = nnx.state(rollout_actor, nnx.Param)
        _by_layer(weights)  # an unknown model is refused before the load
        self._tokenizer, self._calls = tokenizer, itertools.count()
        self.llm = LLM(model, **_engine_options(rollout_config) | options)
        try:
            _check_devices(self.llm, mesh)
            self.update_params(weights)
        except Exception:
            self.llm.close()
            raise

    def generate(self, prompts: list[str], rollout_config: RolloutConfig, **kwargs: Any) -> RolloutOutput:
        if kwargs:
            raise InvalidRequest(f"generate does not take {', '.join(kwargs)}; set the fields of rollout_config")
        width = rollout_config.max_prompt_length
        encoded = [self._encode(prompt, width) for prompt in prompts]
        results = self.llm.generate(encoded, self._sampling(rollout_config).split(len(prompts)))

        padded = np.full((len(prompts), width), self.pad_id(), np.int32)
        for row, ids in zip(padded, encoded, strict=True):
            row[width - len(ids) :] = ids
        without_stops = [each.token_ids[:-1] if each.finish_reason == "stop" else each.token_ids for each in results]
        logprobs = [np.array([entry.logprob for entry in each.logprobs or ()], np.float32) for each in results]
        return RolloutOutput(
            text=[self._tokenizer.decode(ids) for ids in without_stops],
            logits=None,
            tokens=[np.array(each.token_ids, np.int32) for each in results],
            left_padded_prompt_tokens=padded,
            logprobs=logprobs if rollout_config.return_logprobs else None,
        )

    def get_per_token_logps(self, prompt_tokens: jax.Array, completion_tokens: jax.Array) -> jax.Array:
        """At temperature 1. As in tunix's trainer, every token equal to the pad id is left out; those get 0."""
        rows = np.concatenate([prompt_tokens, completion_tokens], axis=1)
        live = rows != self.pad_id()
        sequences = [row[own].tolist() for row, own in zip(rows, live, strict=True)]
        results = self.llm.generate(sequences, _PLAIN.replace(max_tokens=0, logprobs=0), echo=True)
        logprobs = np.zeros(rows.shape, np.float32)
        logprobs[live] = [entry.logprob or 0 for each in results for entry in each.logprobs or ()]
        return jnp.asarray(logprobs[:, prompt_tokens.shape[1] :])

    def update_params(self, params: nnx.State, filter_types: tuple[Any, ...] | None = None) -> None:
        """A layer at a time, since each is copied into the checkpoint's shapes."""
        for layer in _by_layer(params):
            self.llm.update_params({name: _as_stored(array, inputs) for name, (array, inputs) in layer.items()})

    def pad_id(self) -> int:
        return self._tokenizer.pad_id()

    def eos_id(self) -> int:
        return self._tokenizer.eos_id()

    def model(self) -> None:
        """The engine has no module for tunix to move about."""

    def _encode(self, prompt: str, longest: int) -> list[int]:
        ids, bos = list(self._tokenizer.encode(prompt)), self._tokenizer.bos_id()
        if bos is not None and bos > 0:  # tunix's own sampler takes an id of 0 for none
            ids = self._tokenizer.dedup_bos_ids([bos, *ids])
        if len(ids) > longest:
            raise InvalidRequest(f"a prompt has {len(ids)} tokens; raise max_prompt_length from {longest}", "prompt")
        return ids

    def _sampling(self, config: RolloutConfig) -> SamplingParams:
        return _PLAIN.replace(
            max_tokens=config.max_tokens_to_generate,
            temperature=config.temperature,
            top_k=config.top_k or 0,
            top_p=1 if config.top_p is None else config.top_p,
            stop_token_ids=config.eos_tokens or [self.eos_id()],
            logprobs=0 if config.return_logprobs else None,
            seed=None if config.seed is None else _seed_of_call(config.seed, next(self._calls)),
        )


def _engine_options(config: RolloutConfig) -> dict[str, Any]:
    options = {"logprobs_mode": "processed_logprobs", "max_model_len": config.kv_cache_size}
    if config.data_type is not None:
        options["dtype"] = jnp.dtype(config.data_type).name
    if config.tensor_parallel_size > 0:
        options["tp"] = config.tensor_parallel_size
    if config.data_parallel_size > 0:
        options["dp"] = config.data_parallel_size
    if config.expert_parallel_size > 1:
        options["ep"] = config.expert_parallel_size
    return options


def _check_devices(llm: LLM, mesh: jax.sharding.Mesh) -> None:
    taken = sorted(device.id for device in jax.tree.leaves(llm.params)[0].devices())
    given = sorted(device.id for device in mesh.devices.flat)
    if not set(taken) <= set(given):
        raise InvalidOption(
            f"the engine took devices {taken}, but the rollout's mesh has {given}; "
            "give that mesh the host's first devices, and set tensor_parallel_size to their number"
        )


def _seed_of_call(seed: Any, call: int) -> int:
    """tunix passes the same seed every time, as an integer or as a key of either kind."""
    if isinstance(seed, jax.Array) and jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
        seed = jax.random.key_data(seed)
    return int.from_bytes(hashlib.blake2b(f"{np.asarray(seed).tolist()} {call}".encode(), digest_size=7).digest())


def _by_layer(params: nnx.State) -> list[dict[str, tuple[jax.Array, int]]]:
    """Under the checkpoint's names, each array with its number of input axes."""
    layers: defaultdict[Any, dict[str, tuple[jax.Array, int]]] = defaultdict(dict)
    for path, variable in nnx.to_flat_state(params):
        name, inputs = _checkpoint_name(".".join(map(str, path)))
        layers[path[1] if path[0] == "layers" else None][name] = variable[...], inputs
    if not layers:
        raise InvalidOption("tunix sent no weights; the engine cannot be offloaded, so set offload_to_cpu=False")
    return list(layers.values())


def _checkpoint_name(path: str) -> tuple[str, int]:
    for pattern, name, inputs in _NAMES:
        if match := re.fullmatch(pattern, path):
            return match.expand(name), inputs
    raise InvalidOption(f"{path} cannot be synced; use tunix's Llama 3, Qwen2 or Qwen3, without experts or LoRA")


def _as_stored(array: jax.Array, inputs: int) -> jax.Array:
    return array.reshape(np.prod(array.shape[:inputs]), -1).T if inputs else array
