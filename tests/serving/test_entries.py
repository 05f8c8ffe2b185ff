import io
import json
import random
import tracemalloc

import pytest
from jaxinfer_serving.batch import entries
from jaxinfer_serving.batch.entries import read_entries

BODIES = [{"prompt": "naïve \u2028 🙂"}, {"messages": [{"role": "user", "content": "a\r\nb"}]}, {"prompt": [1, 2]}]
LINES = [json.dumps(body, ensure_ascii=False) for body in BODIES]
CLEAN = "\n".join(LINES) + "\n"


def read(data, endpoint=None):
    return list(read_entries(io.BytesIO(data), endpoint))


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        CLEAN.rstrip().encode(),
        CLEAN.encode("utf-8-sig"),
        b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
        "\r\n".join(LINES).encode(),
        "\r".join(LINES).encode(),
        ("\n \t\n" + "\n\n".join(LINES) + "\n\n").encode(),
        "\r\n".join(LINES).encode("utf-16"),
        b"\xfe\xff" + CLEAN.encode("utf-16-be"),
        CLEAN.encode("utf-16-le"),
        CLEAN.encode("utf-32"),
    ],
)
def test_any_encoding_and_line_ending_reads_as_the_clean_file_does(data):
    got = [(entry.custom_id, entry.url, entry.body) for entry in read(data)]
    urls = ["/v1/completions", "/v1/chat/completions", "/v1/completions"]
    assert got == list(zip(["request-1", "request-2", "request-3"], urls, BODIES, strict=True))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "cut', "not valid JSON"),
        (b'{"prompt": "caf\xe9"}', "UTF-8"),
        (b'{"prompt": "\\ud800"}', "not valid JSON"),
        (b'["prompt"]', "JSON object"),
        (b'{"text": "a"}', "['text']"),
        (b'{"prompt": "a", "messages": []}', "exactly one"),
        (b'{"custom_id": "first", "prompt": "a"}', "already used on line 1"),
        (b'{"custom_id": [], "prompt": "a"}', "custom_id must be"),
        (b'{"url": "/v1/embeddings", "body": {}}', "/v1/embeddings"),
        (b'{"method": "GET", "body": {}}', "POST"),
        (b'{"prompt": "' + b"a" * 500 + b'"}', "longer than the limit"),
    ],
)
def test_a_bad_line_names_its_cause_and_spoils_no_other(line, cause, monkeypatch):
    monkeypatch.setattr(entries, "MAX_BODY_BYTES", 100)
    first, bad, last = read(b'{"custom_id": "first", "prompt": "a"}\n\n' + line + b'\n{"prompt": "z"}\n')
    assert bad.line == 3 and cause in str(bad.problem)
    assert (first.problem, last.problem, last.line, last.body) == (None, None, 4, {"prompt": "z"})


def test_utf16_cut_in_the_middle_of_a_character_loses_only_its_last_line():
    assert [entry.problem is None for entry in read(CLEAN.encode("utf-16")[:-5])] == [True, True, False]


def test_equal_lines_have_different_result_ids_that_do_not_depend_on_the_encoding():
    text = '{"prompt": "a"}\n' * 3
    ids = [entry.id for entry in read(text.encode())]
    assert len(set(ids)) == 3
    assert ids == [entry.id for entry in read(text.replace("\n", "\r\n").encode("utf-16"))]


def test_damaged_files_give_entries_and_never_an_exception():
    rng = random.Random(0)
    outcomes = set()
    for _ in range(1500):
        data = bytearray(CLEAN.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32"])))
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(data))
            data[at : at + rng.randint(0, 3)] = rng.randbytes(rng.randint(0, 3))
        got = read(bytes(data), rng.choice([None, "/v1/completions"]))
        assert [entry.line for entry in got] == sorted({entry.line for entry in got})
        assert all(entry.problem or entry.url for entry in got)
        outcomes |= {entry.problem is None for entry in got}
    assert outcomes == {True, False}


def test_only_the_ids_are_held_while_reading(tmp_path):
    path = tmp_path / "in.jsonl"
    path.write_text((json.dumps({"prompt": "x" * 5000}) + "\n") * 2000)
    tracemalloc.start()
    count = sum(1 for _ in read_entries(path.open("rb")))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 2000 and peak < path.stat().st_size / 20


def test_a_null_body_is_an_absent_one():
    (entry,) = read_entries(io.BytesIO(b'{"prompt": "hi", "body": null}'))
    assert entry.problem is None and entry.body["prompt"] == "hi"
