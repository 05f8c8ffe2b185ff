import io
import json
import random

import pytest
import sentencepiece
import tokenizers
from jaxinfer_convert import CheckpointError
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from jaxinfer.text.tokenizer import load_tokenizer
from jaxinfer.text.tokenizer.base import splitter
from jaxinfer.text.tokenizer.guard import guard, unguard
from jaxinfer.text.tokenizer.incremental import Detokenizer
from tests.text.asking import chat, chat_request, complete
from tests.text.tiny_tokenizer import BOS, TURN, write_tokenizer

CORPUS = [
    f"{role}: the quick brown fox jumps over {number} lazy dogs"
    for number in range(30)
    for role in ("user", "assistant")
]
TEXTS = ["the fox", " the  fox ", "dogs\njump\t", "naïve 世界 🌍!", "a", ""]


def write_sentencepiece(folder, config=None, **training):
    model = io.BytesIO()
    options = {"model_type": "bpe", "vocab_size": 340, "byte_fallback": True, "minloglevel": 2, "num_threads": 1}
    options |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, **training}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(CORPUS), model_writer=model, **options)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "tokenizer_config.json").write_text(json.dumps(config or {}))
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def write_json(folder, kind):
    """The three ways in which tokenizer.json files write spaces and bytes."""
    tokenizer, alphabet = tokenizers.Tokenizer(models.BPE(byte_fallback=kind != "byte_level")), []
    if kind == "byte_level":
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    elif kind == "metaspace":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
        tokenizer.decoder = decoders.Sequence([decoders.Metaspace(prepend_scheme="never"), decoders.ByteFallback()])
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        tokenizer.decoder = decoders.Sequence(steps)
    special = ["<unk>", "<pad>", "<|startoftext|>", "<|endoftext|>"]
    size = 330 if alphabet else 130
    tokenizer.train_from_iterator(
        CORPUS,
        trainers.BpeTrainer(vocab_size=size, special_tokens=special, initial_alphabet=alphabet, show_progress=False),
    )
    spec = json.loads(tokenizer.to_str())
    for byte in range(0 if alphabet else 256):
        spec["model"]["vocab"][f"<0x{byte:02X}>"] = len(spec["model"]["vocab"])
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


@pytest.mark.parametrize("kind", ["byte_level", "metaspace", "replace", "sentencepiece", "sentencepiece_unpadded"])
def test_tokens_and_streamed_text_equal_the_librarys(tmp_path, kind):
    if kind.startswith("sentencepiece"):
        library = write_sentencepiece(tmp_path, add_dummy_prefix=kind == "sentencepiece")
        encode = library.encode
    else:
        library = write_json(tmp_path, kind)

        def encode(text):
            return library.encode(text).ids

    tokenizer, rng = load_tokenizer(tmp_path), random.Random(0)
    for text in TEXTS + ["".join(rng.choices(TEXTS, k=3)) for _ in range(20)]:
        tokens = tokenizer.encode(text)
        assert tokens == encode(text)
        assert tokenizer.decode(tokens) == library.decode(tokens) == text
        for cut in range(len(tokens)):
            if "\ufffd" not in (before := library.decode(tokens[:cut])):
                detokenizer = Detokenizer(tokenizer, tokens[:cut], skipped=())
                assert before + "".join(map(detokenizer.add, tokens[cut:])) == text


def test_a_sentencepiece_continuation_keeps_its_space_unless_it_starts_the_text(pipeline_with, tmp_path):
    library = write_sentencepiece(tmp_path)
    pipeline = pipeline_with(library.encode("quick fox"), folder=tmp_path)
    result = complete(pipeline, prompt="the")
    assert (result.text, result.prompt_token_ids, result.matched_stop) == (" quick fox", [1, *library.encode("the")], 2)
    assert complete(pipeline, prompt="").text == "quick fox"
    assert complete(pipeline, prompt="the", regex="é [a-c]").text[:2] == "é "


@pytest.mark.parametrize("legacy", [True, False])
def test_added_tokens_are_laid_over_sentencepiece(tmp_path, legacy):
    added = {"340": {"content": "<|a|>", "special": True}, "342": {"content": "<b>", "lstrip": True, "rstrip": True}}
    config = {"added_tokens_decoder": added, "legacy": legacy, "add_bos_token": False, "add_eos_token": True}
    library = write_sentencepiece(tmp_path, config)
    tokenizer = load_tokenizer(tmp_path)
    tokens = tokenizer.encode("<s>the<|a|>fox <b> dogs", add_special=True)
    space = " " * legacy
    assert b"".join(map(tokenizer.token_bytes, tokens)).decode() == f"<s>{space}the<|a|>{space}fox<b>{space}dogs</s>"
    assert [token for token in tokens if token < 3 or token >= 340] == [1, 340, 342, 2]
    assert tokenizer.special_ids == {0, 1, 2, 340}
    assert tokenizer.encode_plain("<s><|a|>") == library.encode("<s><|a|>")


def test_special_tokens_can_be_read_as_plain_text(pipeline_with):
    pipeline = pipeline_with()
    assert pipeline.tokenize("<|turn|>", add_special=True) == [BOS, TURN]
    assert pipeline.tokenize("<|turn|>", parse_special=False) == list(b"<|turn|>")
    assert pipeline.detokenize([TURN, 97]) == "<|turn|>a"
    with pytest.raises(ValueError, match="259, which is not a token id"):
        pipeline.detokenize([259])


def test_truncation_and_padding_saved_in_the_file_are_not_applied(tmp_path):
    tokenizer = write_tokenizer(tmp_path)
    tokenizer.enable_truncation(2), tokenizer.enable_padding(length=9), tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert load_tokenizer(tmp_path).encode("abcd") == list(b"abcd")


@pytest.mark.parametrize(
    ("name", "content"), [("tokenizer.json", "{}"), ("tokenizer.model", "nonsense"), ("tokenizer.model", "")]
)
def test_a_damaged_tokenizer_is_named(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(CheckpointError, match=name):
        load_tokenizer(tmp_path)


def write_xverse(folder, **config):
    library = write_json(folder, "metaspace")
    spec = json.loads(library.to_str())
    spec["pre_tokenizer"] = spec["decoder"]["decoders"][0] = {
        "type": "Metaspace",
        "replacement": "▁",
        "add_prefix_space": False,
    }
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    (folder / "config.json").write_text(json.dumps({"model_type": "xverse", "eos_token_id": 3, **config}))
    return library


def test_xverse_moe_has_an_old_tokenizer_and_role_labels_that_are_encoded_apart(pipeline_with, tmp_path):
    library = write_xverse(tmp_path, num_experts=8)
    turns = [("system", "the"), ("user", "fox"), ("assistant", "jumps"), ("tool", "over")]
    messages = [{"role": role, "content": text, "tool_call_id": "1"} for role, text in turns]
    parts = ["system: ", "the", "\n", "user: ", "fox", "\n", "assistant: ", "jumps", "<|endoftext|>"]
    parts += ["exec: ", "over", "\n", "assistant: "]
    pipeline = pipeline_with("dogs", folder=tmp_path)
    assert pipeline.render(chat_request(messages=messages)) == "".join(parts)
    result = chat(pipeline, messages=messages)
    assert result.prompt_token_ids == [token for part in parts for token in library.encode(part).ids]
    assert result.prompt_token_ids != library.encode("".join(parts)).ids
    assert (result.text, result.matched_stop) == ("dogs", 3)


def test_dense_xverse_has_its_own_labels(pipeline_with, tmp_path):
    write_xverse(tmp_path)
    messages = [{"role": role, "content": role} for role in ("user", "assistant", "user")]
    expected = "Human: user\n\nAssistant: assistant<|endoftext|>Human: user\n\nAssistant: "
    assert pipeline_with(folder=tmp_path).render(chat_request(messages=messages)) == expected


@pytest.mark.parametrize("kind", ["byte_level", "metaspace", "replace", "sentencepiece"])
def test_a_guarded_spelling_is_ordinary_text_between_real_special_tokens(tmp_path, kind):
    write_sentencepiece(tmp_path) if kind == "sentencepiece" else write_json(tmp_path, kind)
    tokenizer, text = load_tokenizer(tmp_path), "the <unk><unk> fox"
    before, after = tokenizer.encode("the dogs<unk>"), tokenizer.encode("<unk> over")
    tokens = tokenizer.encode(f"the dogs<unk>{guard(text, tokenizer.special_pattern)}<unk> over")
    assert tokens == [*before, *tokenizer.encode_plain(text), *after]
    assert tokens.count(tokenizer.special["<unk>"]) == 2


def test_no_spelling_survives_the_guard_however_they_overlap():
    rng, spellings = random.Random(0), ["aa", "aba", "abab", "bb", "[a]"]
    for text in ("".join(rng.choices("aab[]", k=12)) for _ in range(500)):
        guarded = guard(text, splitter(spellings))
        assert unguard(guarded) == text and not any(each in guarded for each in spellings)
