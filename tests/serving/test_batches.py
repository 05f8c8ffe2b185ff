"""Files and batches over HTTP, and what survives a restart."""

import errno
import json
import shutil
import time
from pathlib import Path

import openai
import pytest
from jaxinfer_serving.batch import manager, store
from jaxinfer_serving.batch.results import AppendedResults
from jaxinfer_serving.batch.store import Store

from tests.serving.servers import COMPLETIONS, serving, serving_process, until
from tests.text.fake_engine import fake_pipeline
from tests.text.tiny_tokenizer import write_tokenizer

STORE_OF_FORMAT_1 = Path(__file__).parent / "store_format_1"


def line(custom_id, url=COMPLETIONS, **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": {"prompt": custom_id} | body})


def upload(client, data, name="in.jsonl"):
    return client.openai.files.create(file=(name, data), purpose="batch")


def start(client, lines, **fields):
    file = upload(client, "\n".join(lines).encode())
    return client.openai.batches.create(input_file_id=file.id, endpoint=COMPLETIONS, completion_window="24h", **fields)


def wait(client, batch_id, condition=lambda batch: batch.status in ("completed", "failed", "cancelled", "expired")):
    return until(lambda: condition(batch := client.openai.batches.retrieve(batch_id)) and batch)


def results(client, file_id):
    lines = [json.loads(text) for text in client.openai.files.content(file_id).text.splitlines()] if file_id else []
    by_id = {result["custom_id"]: result for result in lines}
    assert len(by_id) == len(lines)
    return by_id


def texts(client, file_id):
    return {key: result["response"]["body"]["choices"][0]["text"] for key, result in results(client, file_id).items()}


def repeating(folder):
    """Repeats its prompt; one that starts with "slow" goes on for longer than any test waits."""

    def script(request):
        return request.prompt[1:] * (800 if bytes(request.prompt[1:5]) == b"slow" else 1)

    return fake_pipeline(folder, script, delay=0.005)


def test_a_file_is_stored_under_our_id_whatever_it_is_called(client):
    root = client.server.store.root
    before = set(root.parent.rglob("*"))
    file = upload(client, b"\x00bytes", name="../escape.jsonl")
    assert (file.bytes, file.filename, file.purpose, file.status) == (6, "../escape.jsonl", "batch", "processed")
    assert set(root.parent.rglob("*")) - before == {root / "files" / f"{file.id}.{end}" for end in ("json", "data")}
    assert client.openai.files.retrieve(file.id) == file
    assert client.openai.files.content(file.id).content == b"\x00bytes"
    assert client.openai.files.delete(file.id).deleted and set(root.parent.rglob("*")) == before
    for path in (file.id, f"{file.id}/content", "..%2Fstore.json/content", "%00"):
        assert client.http.get(f"/v1/files/{path}").status_code == 404


@pytest.mark.parametrize("cancelled", [False, True])
def test_a_full_disk_is_named_and_a_batch_goes_on_once_it_has_room(cancelled, tmp_path, monkeypatch):
    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def half_written(results, line):
        results._file.write(line[: len(line) // 2])
        no_room()

    monkeypatch.setattr(manager, "FULL_DISK_SECONDS", 0.01)
    with serving(repeating(tmp_path), tmp_path / "storage") as client:
        with monkeypatch.context() as disk:
            disk.setattr(AppendedResults, "_write", half_written)
            batch = wait(client, start(client, [line("a")]).id, lambda batch: batch.errors)
            assert (batch.status, batch.errors.data[0].code) == ("in_progress", "disk_full")
            if cancelled:
                wait(client, client.openai.batches.cancel(batch.id).id)
            disk.setattr(store, "_write", no_room)
            with pytest.raises(openai.APIStatusError, match=r"507.*disk is full"):
                upload(client, b"x")
        batch = wait(client, batch.id)
        assert batch.errors is None and client.openai.files.delete(batch.input_file_id).deleted
        assert batch.status == "cancelled" if cancelled else texts(client, batch.output_file_id) == {"a": "a"}


def test_lists_page_from_the_newest(pipeline, tmp_path):
    with serving(pipeline, tmp_path) as client:
        batches = [start(client, [line("a")]) for _ in range(3)]
        files = [batch.input_file_id for batch in batches]
        assert [batch.id for batch in client.openai.batches.list(limit=2)] == [batch.id for batch in batches[::-1]]
        assert [file.id for file in client.openai.files.list(limit=2, order="asc", purpose="batch")] == files
        page = client.http.get("/v1/files", params={"limit": 1, "after": files[2], "purpose": "batch"}).json()
        assert (page["first_id"], page["last_id"], page["has_more"]) == (files[1], files[1], True)


def test_bad_storage_requests_name_their_field(client):
    good = {"input_file_id": upload(client, b"x").id, "endpoint": COMPLETIONS, "completion_window": "24h"}
    for param, response in [
        ("purpose", client.http.post("/v1/files", files={"file": b"x"}, data={"purpose": "fine-tune"})),
        ("file", client.http.post("/v1/files", json={"purpose": "batch"})),
        (None, client.http.post("/v1/files", content=b"x", headers={"Content-Type": "multipart/form-data"})),
        ("limit", client.http.get("/v1/batches?limit=101")),
        ("order", client.http.get("/v1/files?order=up")),
        ("endpoint", client.http.post("/v1/batches", json=good | {"endpoint": "/v1/embeddings"})),
        ("completion_window", client.http.post("/v1/batches", json=good | {"completion_window": "1h"})),
    ]:
        assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert client.http.post("/v1/batches", json=good | {"input_file_id": "file-none"}).status_code == 404


def test_successes_and_failures_go_to_their_own_files(client):
    client.engine.script = lambda request: request.prompt[1:]
    lines = [line("a"), line("streams", stream=True), line("b"), line("hot", top_p=2), line("other", model="x")]
    created = start(client, lines, metadata={"run": "1"})
    assert (created.status, created.metadata, created.completed_at) == ("validating", {"run": "1"}, None)
    batch = wait(client, created.id)
    assert batch.status == "completed" and batch.request_counts.to_dict() == {"total": 5, "completed": 2, "failed": 3}
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at < batch.expires_at
    assert texts(client, batch.output_file_id) == {"a": "a", "b": "b"}
    statuses = {key: each["response"]["status_code"] for key, each in results(client, batch.error_file_id).items()}
    assert statuses == {"streams": 400, "hot": 400, "other": 404}
    assert client.openai.files.retrieve(batch.output_file_id).purpose == "batch_output"
    with pytest.raises(openai.BadRequestError, match="completed"):
        client.openai.batches.cancel(batch.id)


def test_a_file_with_bad_lines_fails_whole_and_lists_them(client):
    batch = wait(client, start(client, [line("a"), "{", "", line("a"), line("b", url="/v1/chat/completions")]).id)
    problems = [(each.line, each.code) for each in batch.errors.data]
    assert problems == [(2, "invalid_json_line"), (4, "duplicate_custom_id"), (5, "invalid_url")]
    assert (batch.status, batch.output_file_id, client.engine.requests) == ("failed", None, [])


@pytest.mark.parametrize(("count", "code"), [(0, "empty_file"), (4, "too_many_requests")])
def test_a_file_with_no_lines_or_too_many_fails(client, monkeypatch, count, code):
    monkeypatch.setattr(manager, "MAX_LINES", 3)
    batch = wait(client, start(client, [line(str(number)) for number in range(count)] + [" "]).id)
    assert [each.code for each in batch.errors.data] == [code]


def test_lines_wait_out_a_full_queue(client):
    client.engine.max_waiting = 0
    batch = start(client, [line("a")])
    wait(client, batch.id, lambda batch: batch.status == "in_progress")
    time.sleep(0.1)
    client.engine.max_waiting = 1
    assert texts(client, wait(client, batch.id).output_file_id) == {"a": "Hello"}


@pytest.mark.parametrize("end", ["cancelled", "expired"])
def test_a_batch_that_ends_early_keeps_finished_results(tmp_path, end):
    with serving(repeating(tmp_path), tmp_path / "storage") as client:
        batch = start(client, [line("a"), line("slow", max_tokens=4000)])
        wait(client, batch.id, lambda batch: batch.request_counts.completed)
        with pytest.raises(openai.BadRequestError, match="still reading"):
            client.openai.files.delete(batch.input_file_id)
        if end == "cancelled":
            assert client.openai.batches.cancel(batch.id).status == "cancelling"
        else:
            store = client.server.store
            store.save(store.batch(batch.id).model_copy(update={"expires_at": 0}))
        batch = wait(client, batch.id)
        assert (batch.status, texts(client, batch.output_file_id)) == (end, {"a": "a"})
        [skipped] = results(client, batch.error_file_id).values()
        assert (skipped["custom_id"], skipped["response"], skipped["error"]["code"]) == ("slow", None, f"batch_{end}")
        assert not client.engine.live


@pytest.mark.parametrize("engine_fails", [False, True])
def test_a_restart_answers_only_the_lines_that_were_left(tmp_path, engine_fails):
    with serving(repeating(tmp_path), tmp_path / "storage") as client:
        batch = start(client, [line("a"), line("slow", max_tokens=4000)])
        wait(client, batch.id, lambda batch: batch.request_counts.completed)
        if engine_fails:
            client.engine.fail(RuntimeError("device lost"))
    with serving(fake_pipeline(tmp_path), tmp_path / "storage", model="another") as client:
        wait(client, batch.id, lambda batch: batch.request_counts.completed)
        time.sleep(0.2)
        assert not client.engine.requests
    with serving(fake_pipeline(tmp_path), tmp_path / "storage") as client:
        batch = wait(client, batch.id)
        assert (texts(client, batch.output_file_id), batch.error_file_id) == ({"a": "a", "slow": "Hello"}, None)
        assert len(client.engine.requests) == 1


def test_a_crash_just_after_the_output_was_written_does_not_write_it_twice(tmp_path, monkeypatch):
    def save_unless_ended(store, batch, save=Store.save):
        if batch.ended:
            raise OSError("no space left")
        save(store, batch)

    with monkeypatch.context() as patch, serving(repeating(tmp_path), tmp_path / "storage") as client:
        patch.setattr(Store, "save", save_unless_ended)
        batch = start(client, [line("a")])
        [output] = until(lambda: client.openai.files.list(purpose="batch_output").data)
    with serving(repeating(tmp_path), tmp_path / "storage") as client:
        assert wait(client, batch.id).output_file_id == output.id
        assert client.openai.files.list(purpose="batch_output").data == [output]


def test_a_store_of_format_1_is_still_read_and_resumed(tmp_path):
    with serving(repeating(tmp_path), shutil.copytree(STORE_OF_FORMAT_1, tmp_path / "storage")) as client:
        unfinished, finished = client.openai.batches.list()
        assert texts(client, finished.output_file_id) == {"old": "old"}
        batch = wait(client, unfinished.id)  # it has expired since
        assert (batch.status, texts(client, batch.output_file_id)) == ("expired", {"a": "a"})
        assert list(results(client, batch.error_file_id)) == ["slow"]


def test_a_store_in_use_or_of_a_later_format_is_refused(tmp_path):
    store = Store(tmp_path)
    with pytest.raises(ValueError, match="another server"):
        Store(tmp_path)
    store.close()
    (tmp_path / "store.json").write_text('{"format": 2}')
    with pytest.raises(ValueError, match="format 2"):
        Store(tmp_path)


@pytest.mark.slow
def test_a_batch_survives_kill_9_with_each_line_answered_once(tmp_path):
    write_tokenizer(tmp_path)
    prompts = [f"prompt {number}" for number in range(3000)]
    for stage in range(3):
        with serving_process(tmp_path, tmp_path / "storage", fake=True) as client:  # leaving it is a kill -9
            if stage == 0:
                batch = start(client, map(line, prompts))
            if stage < 2:
                seen = wait(client, batch.id, lambda batch: batch.request_counts.completed > 600 * stage + 100)  # noqa: B023
                assert seen.status == "in_progress"
            else:
                batch = wait(client, batch.id)
                assert texts(client, batch.output_file_id) == {prompt: prompt for prompt in prompts}
                assert batch.request_counts.to_dict() == {"total": 3000, "completed": 3000, "failed": 0}
