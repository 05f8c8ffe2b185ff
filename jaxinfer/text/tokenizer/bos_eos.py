"""Whether a prompt gets a BOS and an EOS, which a `tokenizer.json` and the config beside it can both state.

transformers 4 lets a few tokenizer classes replace the file's post-processor by `add_bos_token` and `add_eos_token`.
transformers 5 ignores those flags, and saves a template in the post-processor instead. A model is served best by the
version that wrote its files: flags count as in 4, and a template without flags counts as in 5.
"""

import tokenizers

from jaxinfer.text.tokenizer.base import BosEos, TokenizerConfig

# The classes that read the flags, and whether each adds a BOS unasked.
_BOS_BY_DEFAULT = {
    "LlamaTokenizer": True,
    "CodeLlamaTokenizer": True,
    "GemmaTokenizer": True,
    "CohereTokenizer": True,
    "GPTNeoXTokenizer": False,
}
_IGNORE_TEMPLATES = ("CodeLlamaTokenizer", "GPTNeoXTokenizer")  # in both versions


def choose_bos_eos(backend: tokenizers.Tokenizer, config: TokenizerConfig, has_template: bool) -> BosEos:
    own = _from_post_processor(backend)
    if not _flags_decide(config, has_template):
        return own

    def named(role: str, otherwise: tuple[int, ...]) -> tuple[int, ...]:
        token = backend.token_to_id(config.named[role]) if role in config.named else None
        return otherwise if token is None else (token,)

    by_default = _BOS_BY_DEFAULT[config.tokenizer_class or "LlamaTokenizer"]
    add_bos = by_default if config.add_bos is None else config.add_bos
    return BosEos(
        bos=named("bos_token", own.bos) if add_bos else (),
        eos=named("eos_token", own.eos) if config.add_eos else (),
    )


def _flags_decide(config: TokenizerConfig, has_template: bool) -> bool:
    stated = config.add_bos is not None or config.add_eos is not None
    if config.tokenizer_class is None:
        return stated
    if config.tokenizer_class not in _BOS_BY_DEFAULT:
        return False
    return stated or not has_template or config.tokenizer_class in _IGNORE_TEMPLATES


def _from_post_processor(backend: tokenizers.Tokenizer) -> BosEos:
    probe = backend.encode("a")
    text = [place for place, added in enumerate(probe.special_tokens_mask) if not added]
    if not text:  # the vocabulary cannot spell the probe
        return BosEos(bos=tuple(probe.ids))
    return BosEos(bos=tuple(probe.ids[: text[0]]), eos=tuple(probe.ids[text[-1] + 1 :]))
