"""SentencePiece's `tokenizer.model`, with the added tokens that transformers lays over it."""

from pathlib import Path

from jaxinfer_convert import CheckpointError
from sentencepiece import SentencePieceProcessor

from jaxinfer.text.tokenizer.base import AddedToken, BosEos, Tokenizer, TokenizerConfig, splitter
from jaxinfer.text.tokenizer.guard import unguard

# In a protobuf the last value of a field wins. These bytes say `normalizer_spec { add_dummy_prefix: false }`.
_NO_PREFIX_SPACE = b"\x1a\x02\x18\x00"


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, path: Path, config: TokenizerConfig) -> None:
        model = _open(path, prefix_space=config.prefix_space is not False)
        self._at_start = model
        self._after_added = model if config.prefix_space_after_added else _open(path, prefix_space=False)
        names = model.id_to_piece(list(range(len(model))))
        added = {
            token: AddedToken(name, special=True)
            for token, name in enumerate(names)
            if model.is_control(token) or model.is_unknown(token) or name in config.special
        } | dict(config.added)
        pieces = [
            bytes([int(name[3:5], 16)]) if model.is_byte(token) else name.replace("▁", " ").encode()
            for token, name in enumerate(names)
        ]
        pieces += [b""] * (max(added, default=0) + 1 - len(pieces))
        for token, entry in added.items():
            pieces[token] = entry.content.encode()
        self._added = {entry.content: (token, entry) for token, entry in added.items()}
        special = {
            text: token for text, (token, entry) in self._added.items() if entry.special or text in config.special
        }
        self._any_added, self._plain_added = splitter(self._added), splitter(self._added.keys() - special.keys())

        own = {"bos_token": model.bos_id(), "eos_token": model.eos_id(), "unk_token": model.unk_id()}
        named = {role: names[token] for role, token in own.items() if token >= 0} | dict(config.named)
        bos, eos = (special.get(named.get(role, "")) for role in ("bos_token", "eos_token"))
        bos_eos = BosEos.configured(config, bos, eos)
        super().__init__(pieces, special, named, bos_eos, pads_start=model.normalize("a").startswith("▁"))

    def _encode(self, text: str, parse_special: bool) -> list[int]:
        parts = (self._any_added if parse_special else self._plain_added).split(text)  # text, added token, text, ...
        tokens = []
        for place in range(0, len(parts), 2):
            part = parts[place]
            if place and self._added[parts[place - 1]][1].rstrip:
                part = part.lstrip()
            token, following = self._added[parts[place + 1]] if place + 1 < len(parts) else (None, None)
            if following and following.lstrip:
                part = part.rstrip()
            tokens += (self._after_added if place else self._at_start).encode(unguard(part))
            tokens += [] if token is None else [token]
        return tokens


def _open(path: Path, prefix_space: bool) -> SentencePieceProcessor:
    model = SentencePieceProcessor()
    try:
        model.LoadFromSerializedProto(path.read_bytes() + (b"" if prefix_space else _NO_PREFIX_SPACE))
    except (RuntimeError, OSError, ValueError):
        raise CheckpointError(f"{path} is not a SentencePiece model; download it again") from None
    return model
