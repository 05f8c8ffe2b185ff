"""The rollout class against tunix itself, which needs an environment of its own; see docs/training.md."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxinfer.errors import InvalidOption, InvalidRequest
from tests.models.engines import TOLERANCE
from tests.reference import tiny
from tests.reference.tiny_configs import CONFIGS

pytestmark = pytest.mark.exhaustive
pytest.importorskip("tunix.rl")

import optax  # noqa: E402
from tunix.models.llama3 import model as llama3  # noqa: E402
from tunix.models.qwen2 import model as qwen2  # noqa: E402
from tunix.models.qwen3 import model as qwen3  # noqa: E402
from tunix.rl import common  # noqa: E402
from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner  # noqa: E402
from tunix.rl.rl_cluster import ClusterConfig, RLCluster, RLTrainingConfig, Role  # noqa: E402
from tunix.rl.rollout.base_rollout import RolloutConfig  # noqa: E402

from jaxinfer.tunix import Rollout  # noqa: E402

PAD, BOS, EOS = 0, 1, 2
THETA = 1_000_000  # tunix's Llama 3 and Qwen3 use it, whatever their config says
CONFIG = RolloutConfig(max_tokens_to_generate=6, max_prompt_length=8, kv_cache_size=16, seed=1, tensor_parallel_size=1)
FAMILIES = {"llama": (llama3, llama3.Llama3), "qwen2": (qwen2, qwen2.Qwen2), "qwen3": (qwen3, qwen3.Qwen3)}


class Numbers:
    """A tokenizer whose texts spell out the ids."""

    def encode(self, text):
        return [int(word) for word in text.split()]

    def decode(self, ids):
        return " ".join(map(str, ids))

    def pad_id(self):
        return PAD

    def bos_id(self):
        return BOS

    def eos_id(self):
        return EOS


def actor_of(family):
    """With other weights than the checkpoint's, so that the engine is right only if it has taken every one."""
    module, model = FAMILIES[family]
    sizes = {"num_layers": 2, "vocab_size": 301, "embed_dim": 64, "hidden_dim": 50, "num_heads": 4, "num_kv_heads": 2}
    config = module.ModelConfig(**sizes, head_dim=CONFIGS[family].get("head_dim", 16), rope_theta=THETA, norm_eps=0.01)
    actor, rng = model(config, rngs=nnx.Rngs(0)), np.random.default_rng(0)

    def draw(like):
        return jnp.asarray(rng.normal(like.ndim == 1, 0.15, like.shape), jnp.float32)

    nnx.update(actor, jax.tree.map(draw, nnx.state(actor, nnx.Param)))
    return actor


def cluster_of(family, folder):
    config = CONFIGS[family] | {"rope_theta": THETA, "rope_scaling": None, "use_sliding_window": False}
    folder = tiny.write_folder(folder / "model", config, tiny.tensors(family))
    (folder / "generation_config.json").write_text('{"top_k": 1, "min_p": 0.9, "repetition_penalty": 5}')
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]).reshape(1, 1), ("fsdp", "tp"))
    cluster_config = ClusterConfig(
        role_to_mesh=dict.fromkeys((Role.ACTOR, Role.REFERENCE, Role.ROLLOUT), mesh),
        rollout_engine=partial(Rollout, folder, dtype="float32", max_num_seqs=8, max_step_tokens=8),
        training_config=RLTrainingConfig(actor_optimizer=optax.adam(1e-2), eval_every_n_steps=10, max_steps=2),
        rollout_config=CONFIG,
    )
    actor = actor_of(family)
    return RLCluster(actor=actor, reference=actor_of(family), tokenizer=Numbers(), cluster_config=cluster_config)


def trainers_logprobs(cluster, prompts, completions, temperature=1.0):
    graph, state = nnx.split(cluster.actor_trainer.model)
    logprobs = common.compute_per_token_logps(graph, state, prompts, completions, PAD, EOS, temperature=temperature)
    return np.where(completions == PAD, 0, logprobs)


def assert_agrees(cluster):
    prompts, completions = jnp.array([[PAD, BOS, 7, 9], [BOS, 5, 6, 200]]), jnp.array([[4, 5, 300], [8, EOS, PAD]])
    ours = cluster.rollout.get_per_token_logps(prompts, completions)
    np.testing.assert_allclose(ours, trainers_logprobs(cluster, prompts, completions), atol=TOLERANCE)
    return ours


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_the_engine_starts_from_the_actors_weights(family, tmp_path):
    cluster = cluster_of(family, tmp_path)
    with cluster.rollout.llm:
        assert_agrees(cluster)


def test_rows_and_calls_differ_repeatably_and_have_the_trainers_logprobs(tmp_path):
    cluster, again = cluster_of("qwen3", tmp_path / "1"), cluster_of("qwen3", tmp_path / "2")
    config, prompts = replace(CONFIG, return_logprobs=True, seed=jax.random.key(1)), ["5 6 7"] * 3 + ["1 9"]
    with cluster.rollout.llm, again.rollout.llm:
        first, second = (cluster.rollout.generate(prompts, config) for _ in range(2))
        assert len({*first.text, *second.text}) == 8
        assert first.left_padded_prompt_tokens[2:].tolist() == [[PAD] * 4 + [BOS, 5, 6, 7], [PAD] * 6 + [BOS, 9]]
        expected = trainers_logprobs(cluster, first.left_padded_prompt_tokens, np.stack(first.tokens), 0.9)
        np.testing.assert_allclose(np.stack(first.logprobs), expected, atol=TOLERANCE)

        start = first.tokens[0][:3].tolist()
        stopped = again.rollout.generate(prompts, replace(config, eos_tokens=start[-1:], seed=jax.random.PRNGKey(1)))
        assert (stopped.tokens[0].tolist(), stopped.text[0]) == (start, Numbers().decode(start[:-1]))
        with pytest.raises(InvalidRequest, match="9 tokens; raise max_prompt_length from 8"):
            cluster.rollout.generate(["5 " * 8], config)


def test_grpo_trains_and_the_engine_follows(tmp_path):
    def share_of_low_ids(prompts, completions, **_):
        return [np.mean([token < 150 for token in Numbers().encode(text)] or [0]) for text in completions]

    cluster = cluster_of("qwen3", tmp_path)
    with cluster.rollout.llm:
        before = assert_agrees(cluster)
        algorithm = GRPOConfig(num_generations=4, num_iterations=1)
        learner = GRPOLearner(rl_cluster=cluster, algo_config=algorithm, reward_fns=share_of_low_ids)
        learner.train([{"prompts": np.array(["5 6 7", "8 9"])}] * 2)
        assert cluster.global_steps == 2
        assert np.abs(assert_agrees(cluster) - before).max() > 0.1


def test_a_weight_that_cannot_be_synced_is_refused_by_name(tmp_path):
    actor = actor_of("qwen3")
    actor.layers[0].attn.q_proj.w_lora_a = nnx.LoRAParam(jnp.zeros((64, 2)))
    with pytest.raises(InvalidOption, match=r"layers\.0\.attn\.q_proj\.w_lora_a cannot be synced"):
        Rollout(tmp_path, rollout_actor=actor, tokenizer=Numbers(), mesh=None, rollout_config=CONFIG)
