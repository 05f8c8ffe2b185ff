"""Two decoders, MTP and EAGLE-3 in NumPy: uncached, in float64, on tensors by their published names."""

import numpy as np


def within(weights, prefix):
    return {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}


class Reference:
    """Llama, Qwen3, DeepSeek-V3 and GLM-4.5, with plain RoPE."""

    def __init__(self, config, weights):
        self.config, self.weights = config, {name: np.asarray(value, np.float64) for name, value in weights.items()}

    def states(self, tokens):
        """The embeddings, then each layer's output."""
        states = [self.weights["model.embed_tokens.weight"][tokens]]
        for index in range(self.config["num_hidden_layers"]):
            states.append(self.layer(within(self.weights, f"model.layers.{index}."), states[-1]))
        return states

    def final(self, tokens):
        return self.norm(self.weights, "model.norm", self.states(tokens)[-1])

    def logits(self, tokens):
        return self.final(tokens) @ self.weights["lm_head.weight"].T

    def norm(self, weights, name, x):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + self.config["rms_norm_eps"]) * weights[f"{name}.weight"]

    def layer(self, weights, x):
        x = x + self.attention(within(weights, "self_attn."), self.norm(weights, "input_layernorm", x))
        return self.feed_forward(weights, x)

    def feed_forward(self, weights, x):
        y, own = self.norm(weights, "post_attention_layernorm", x), within(weights, "mlp.")
        return x + (self.experts(own, y) if "gate.weight" in own else mlp(own, y))

    def attention(self, weights, x):
        q, k, v = self.latent_heads(weights, x) if "kv_b_proj.weight" in weights else self.heads(weights, x)
        k, v = (np.repeat(each, q.shape[1] // each.shape[1], axis=1) for each in (k, v))
        scores = np.einsum("ihd,jhd->hij", q, k) / np.sqrt(q.shape[-1])
        shares = np.tril(np.exp(scores - scores.max(-1, keepdims=True)))
        out = np.einsum("hij,jhd->ihd", shares / shares.sum(-1, keepdims=True), v)
        return linear(weights, "o_proj", out.reshape(len(x), -1))

    def heads(self, weights, x):
        q, k, v = (linear(weights, f"{name}_proj", x).reshape(len(x), -1, self.config["head_dim"]) for name in "qkv")
        if "q_norm.weight" in weights:
            q, k = self.norm(weights, "q_norm", q), self.norm(weights, "k_norm", k)
        turning = int(q.shape[-1] * self.config.get("partial_rotary_factor", 1))
        q, k = (np.concatenate([self.rotate(*np.split(x[..., :turning], 2, -1)), x[..., turning:]], -1) for x in (q, k))
        return q, k, v

    def latent_heads(self, weights, x):
        heads, plain = self.config["num_attention_heads"], self.config["qk_nope_head_dim"]
        small = Reference(self.config | {"rms_norm_eps": 1e-6}, {})
        q = linear(weights, "q_b_proj", small.norm(weights, "q_a_layernorm", linear(weights, "q_a_proj", x)))
        q, q_turning = np.split(q.reshape(len(x), heads, -1), [plain], -1)
        latent, k_turning = np.split(linear(weights, "kv_a_proj_with_mqa", x), [self.config["kv_lora_rank"]], -1)
        expanded = linear(weights, "kv_b_proj", small.norm(weights, "kv_a_layernorm", latent))
        k, v = np.split(expanded.reshape(len(x), heads, -1), [plain], -1)
        k_turning = np.repeat(k_turning[:, None], heads, axis=1)
        q_turned, k_turned = (self.rotate(each[..., ::2], each[..., 1::2]) for each in (q_turning, k_turning))
        return np.concatenate([q, q_turned], -1), np.concatenate([k, k_turned], -1), v

    def rotate(self, real, imaginary):
        pairs = real.shape[-1]
        angles = np.arange(len(real))[:, None, None] * self.config["rope_theta"] ** (-np.arange(pairs) / pairs)
        turned = (real + 1j * imaginary) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], -1)

    def experts(self, weights, x):
        config, out = self.config, mlp(within(weights, "shared_experts."), x)
        for row, scores in enumerate(1 / (1 + np.exp(-linear(weights, "gate", x)))):
            groups = (scores + weights["gate.e_score_correction_bias"]).reshape(config["n_group"], -1)
            groups[np.argsort(np.sort(groups)[:, -2:].sum(-1))[: -config["topk_group"]]] = 0
            chosen = np.argsort(groups.ravel())[-config["num_experts_per_tok"] :]
            for expert in chosen:
                share = config["routed_scaling_factor"] * scores[expert] / scores[chosen].sum()
                out[row] += share * mlp(within(weights, f"experts.{expert}."), x[row])
        return out


class HybridReference(Reference):
    """Dense Qwen3.5."""

    def norm(self, weights, name, x):
        return super().norm({"norm.weight": 1 + weights[f"{name}.weight"]}, "norm", x)

    def layer(self, weights, x):
        y, own = self.norm(weights, "input_layernorm", x), within(weights, "linear_attn.")
        mixed = self.delta_net(own, y) if own else self.attention(within(weights, "self_attn."), y)
        return self.feed_forward(weights, x + mixed)

    def attention(self, weights, x):
        size = self.config["head_dim"]
        queries, gates = weights["q_proj.weight"].reshape(-1, 2, size, x.shape[1]).swapaxes(0, 1)
        own = {"q_proj.weight": np.vstack(queries), "o_proj.weight": np.eye(len(queries) * size)}
        return linear(weights, "o_proj", super().attention(weights | own, x) * sigmoid(x @ np.vstack(gates).T))

    def delta_net(self, weights, x):
        heads, key_heads = self.config["linear_num_value_heads"], self.config["linear_num_key_heads"]
        size, taps = self.config["linear_key_head_dim"], weights["conv1d.weight"][:, 0].T
        padded = np.pad(linear(weights, "in_proj_qkv", x), [(len(taps) - 1, 0), (0, 0)])
        mixed = sum(tap * padded[shift : shift + len(x)] for shift, tap in enumerate(taps))
        q, k, v = np.split(mixed * sigmoid(mixed), [key_heads * size, 2 * key_heads * size], -1)
        q, k = (np.repeat(each.reshape(len(x), key_heads, 1, size), heads // key_heads, axis=1) for each in (q, k))
        q, k = (each / np.sqrt((each**2).sum(-1, keepdims=True) + 1e-6) for each in (q, k))
        a, b, z = (linear(weights, f"in_proj_{name}", x) for name in "abz")
        kept = np.exp(-np.exp(weights["A_log"]) * np.logaddexp(0, a + weights["dt_bias"]))
        v = v.reshape(len(x), heads, 1, -1)
        state, out = np.zeros((heads, size, v.shape[-1])), []
        for at in range(len(x)):
            state = state * kept[at, :, None, None]
            state = state + sigmoid(b[at])[:, None, None] * k[at].swapaxes(1, 2) @ (v[at] - k[at] @ state)
            out.append(super().norm(weights, "norm", q[at] @ state / np.sqrt(size)).ravel())
        return linear(weights, "out_proj", np.array(out) * z * sigmoid(z))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def linear(weights, name, x):
    return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)


def mlp(weights, x):
    gate = linear(weights, "gate_proj", x)
    return linear(weights, "down_proj", gate / (1 + np.exp(-gate)) * linear(weights, "up_proj", x))


def mtp_logits(target, history, drafts):
    """For the token after `history` and `drafts`."""
    weights = within(target.weights, f"model.layers.{target.config['num_hidden_layers']}.")
    states, tokens = target.final(history[:-1]), [*history, *drafts]
    while len(states) < len(tokens):
        embedded = target.weights["model.embed_tokens.weight"][tokens[1 : 1 + len(states)]]
        pair = np.concatenate([target.norm(weights, "enorm", embedded), target.norm(weights, "hnorm", states)], -1)
        out = target.norm(weights, "shared_head.norm", target.layer(weights, linear(weights, "eh_proj", pair)))
        states = np.concatenate([states, out[-1:]])
    return target.weights["lm_head.weight"] @ states[-1]


def eagle3_logits(target, head, taps, options, history, drafts):
    """`options` are the flags that are true."""
    weights, tokens = head.weights, [*history, *drafts]
    layer = within(weights, "midlayer.") or within(weights, "layers.0.")
    table = weights.get("embed_tokens.weight", target.weights["model.embed_tokens.weight"])
    tapped = [target.states(history[:-1])[tap] for tap in taps]
    if "fc_norm" in options:
        tapped = [head.norm(weights, f"fc_norm.{index}", state) for index, state in enumerate(tapped)]
    joined = np.concatenate(tapped, -1)
    states = linear(weights, "fc", head.norm(weights, "input_norm", joined) if "norm_before_fc" in options else joined)
    while len(states) < len(tokens):
        embedded = head.norm(layer, "input_layernorm", table[tokens[1 : 1 + len(states)]])
        normed = head.norm(layer, "hidden_norm", states)
        attended = head.attention(within(layer, "self_attn."), np.concatenate([embedded, normed], -1))
        out = head.feed_forward(layer, (normed if "norm_before_residual" in options else states) + attended)[-1:]
        states = np.concatenate([states, head.norm(weights, "norm", out) if "norm_output" in options else out])
    own = linear(weights, "lm_head", head.norm(weights, "norm", out[0]))
    logits = np.full(len(table), -np.inf)
    logits[np.arange(len(own)) + weights["d2t"].astype(int)] = own
    return logits
