from contextlib import closing

import pytest
from etils import epath
from jaxinfer_serving.batch.entries import Entry
from jaxinfer_serving.batch.results import AppendedResults, PartedResults, answered, never_run

RESULTS = [
    answered(Entry(1, "batch_req_1", "a"), 200, {"text": "é"}),
    never_run(Entry(2, "batch_req_2"), "invalid_json_line", "bad"),
    answered(Entry(3, "batch_req_3", "c"), 400, {}),
]
WHOLE = b"".join(result.data for result in RESULTS)


def add_missing(results):
    for result in RESULTS:
        if result.id not in results.ids:
            results.add(result)


def test_a_file_cut_at_any_byte_is_completed_with_each_result_once(tmp_path):
    path = tmp_path / "out.jsonl"
    for cut in range(len(WHOLE) + 1):
        path.write_bytes(WHOLE[:cut])
        with closing(AppendedResults(path)) as results:
            add_missing(results)
        assert (path.read_bytes(), results.failed) == (WHOLE, 2)


@pytest.mark.parametrize("text", ["my notes", "my notes\n", '{"prompt": "a"}\n', "[1]\n", '{"id": "x"}\n'])
def test_a_file_that_holds_something_else_is_left_alone(tmp_path, text):
    path = tmp_path / "notes.txt"
    path.write_text(text)
    with pytest.raises(ValueError, match=r"line 1 of .* is not a batch result"):
        AppendedResults(path)
    assert path.read_text() == text


def test_two_jobs_cannot_share_an_output(tmp_path):
    with closing(AppendedResults(tmp_path / "out")), pytest.raises(ValueError, match="another job"):
        AppendedResults(tmp_path / "out")


@pytest.mark.parametrize("saved", range(4))
def test_parts_in_an_object_store_resume_and_join(tmp_path, saved):
    path = epath.Path(tmp_path / "out.jsonl")
    killed = PartedResults(path, seconds_between_parts=0)
    for result in RESULTS[:saved]:
        killed.add(result)
    resumed = PartedResults(path)
    assert len(resumed.ids) == saved
    add_missing(resumed)
    resumed.finish()
    assert path.read_bytes() == WHOLE
    assert [child.name for child in tmp_path.iterdir()] == ["out.jsonl"]


def test_parts_left_behind_after_the_join_are_not_joined_again(tmp_path):
    path = epath.Path(tmp_path / "out.jsonl")
    add_missing(PartedResults(path, seconds_between_parts=0))
    path.write_bytes(WHOLE)
    resumed = PartedResults(path)
    resumed.finish()
    assert (path.read_bytes(), resumed.failed) == (WHOLE, 2)
