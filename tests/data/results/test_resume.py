import itertools
import json
import os
import shutil
from pathlib import Path

import pytest

from p2p.data.prompts import requests_from_texts
from p2p.data.results import disk
from p2p.data.results.origin import Origin
from p2p.data.results.writer import Completion
from p2p.errors import P2PError
from tests.data.results.writers import ORIGIN, ResultWriter

REQUESTS = requests_from_texts(["a", "日本", "c", "d", "e"])
# As with --n on the command line, the rows do not say how many completions they get.
COMPLETIONS = [1, 2, 1, 3, 1]
ALL = [0, 1, 2, 3, 4]


def finish(writer, *positions, text="é"):
    for position in positions:
        completions = [
            Completion(index, text, "stop", [1], [{"logprob": -0.1}])
            for index in range(COMPLETIONS[position])
        ]
        writer.finish(position, completions, prompt_tokens=1)


def resume(out, text="é"):
    """Runs to the end, last request first. Returns what had to be run."""
    with ResultWriter(REQUESTS, out, resume=True) as writer:
        finish(writer, *reversed(writer.pending), text=text)
    return list(writer.pending)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix != ".origin"}


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda file: None)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """An undisturbed run's file."""
    path = tmp_path_factory.mktemp("whole") / "out.jsonl"
    with ResultWriter(REQUESTS, path) as writer:
        finish(writer, *ALL)
    return path.read_bytes()


def test_a_file_cut_anywhere_is_finished_with_only_what_it_lacks(out, whole):
    line_ends = list(itertools.accumulate(map(len, whole.splitlines(keepends=True))))
    ends = [line_ends[count - 1] for count in itertools.accumulate(COMPLETIONS)]
    for cut in {*range(line_ends[1]), *(end - back for end in line_ends for back in (0, 1, 2))}:
        out.write_bytes(whole[:cut])
        assert resume(out) == [position for position in ALL if ends[position] - 1 > cut]
        assert contents(out.parent) == {out.name: whole}


def test_a_request_that_lacks_a_line_is_redone_whole_and_never_mixed(out, whole):
    lines = whole.splitlines(keepends=True)
    out.write_bytes(lines[0] + lines[1])
    Path(f"{out}.pending").write_bytes(lines[7] + lines[4] + lines[5] + lines[6][:30])
    assert resume(out, text="new") == [1, 2, 3]
    texts = [json.loads(line)["completion"] for line in out.read_text().splitlines()]
    assert texts == ["é", *["new"] * 6, "é"]


def kills(out, finished):
    """What a kill at each moment of a resumed run would leave, with what had finished by then."""
    left, finished = [], set(finished)

    def copy():
        folder = out.parent.with_name(f"{out.parent.name}-{len(left)}")
        shutil.copytree(out.parent, folder, ignore=shutil.ignore_patterns("*.lock*"))
        left.append((folder / out.name, set(finished)))

    def after_a_copy(change):
        return lambda *args: (copy(), change(*args))[1]

    def add_in_two(file, line, add=disk.Appender.add):
        for piece in (line[: len(line) * 2 // 3], line[len(line) * 2 // 3 :]):
            copy()
            add(file, piece)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(disk.Appender, "add", add_in_two)
        patch.setattr(os, "truncate", after_a_copy(os.truncate))
        patch.setattr(Path, "replace", after_a_copy(Path.replace))
        with ResultWriter(REQUESTS, out, resume=True) as writer:
            assert not finished & set(writer.pending)
            for position in sorted(writer.pending, key=[2, 0, 4, 3, 1].index):
                finish(writer, position)
                finished.add(position)
            copy()
    return left


@pytest.mark.parametrize("finished", [set(), {2, 3}])
def test_two_kills_at_any_moments_lose_nothing(tmp_path, whole, finished):
    out = tmp_path / "run" / "out.jsonl"
    with ResultWriter(REQUESTS, out) as writer:
        finish(writer, *finished)
    twice = [each for once in kills(out, finished) for each in kills(*once)]
    assert len(twice) > 100
    for path, done in twice:
        assert not done & set(resume(path))
        assert contents(path.parent) == {path.name: whole}


def test_errors_are_tried_again_and_stay_until_there_is_a_new_result(out, whole):
    with ResultWriter(REQUESTS, out) as writer:
        writer.fail(1, "too long")
        finish(writer, 0, 2, 4)
    before = contents(out.parent)
    with ResultWriter(REQUESTS, out, resume=True) as writer:
        assert list(writer.pending) == [1, 3]
        with pytest.raises(ValueError, match="already"):
            finish(writer, 2)
    assert contents(out.parent) == before
    assert resume(out) == [1, 3]
    assert contents(out.parent) == {out.name: whole}


def test_a_missing_file_starts_afresh_even_beside_an_old_pending_file(out, whole):
    Path(f"{out}.pending").write_bytes(whole)
    assert resume(out) == ALL
    assert contents(out.parent) == {out.name: whole, f"{out.name}.1.pending": whole}


@pytest.mark.parametrize(
    "saved",
    [
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n\r\n"),
        lambda data: b"".join(reversed(data.splitlines(keepends=True))),
        lambda data: data + data + b"\0" * 100,
        lambda data: "\n".join(json.dumps(json.loads(x)) for x in data.splitlines()).encode(),
    ],
)
def test_a_file_that_another_program_saved_is_put_right(out, whole, saved):
    out.write_bytes(saved(whole))
    assert resume(out) == []
    assert contents(out.parent) == {out.name: whole}


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (lambda data: data.replace(b'"prompt": "', b'"prompt": "x'), 'line 1: .* "prompt": "xa"'),
        (lambda data: data.replace(b'"id": ', b'"id": 9'), "line 1: .* none of the prompts"),
        (lambda data: data.replace(b'"id": 4', b'"id": [4]'), 'line 8: "id" must be'),
        (lambda data: data.replace(b'"index": 2', b'"index": 3'), 'line 7: "index" must be'),
        (lambda data: data.replace(b'"version": 1', b'"version": 2'), "line 1: .* version 2"),
        (lambda data: data + data.replace(b"stop", b"length"), "line 9: .* in .* line 1"),
        (lambda data: data[:20] + b"\n" + data, "line 1: not a result"),
        (lambda data: data.replace(b"\n", b"\r"), "line 1: not a result"),
        (lambda data: data.replace(b"\n", b""), "line 1: not a result"),
        (lambda data: data.decode().encode("utf-16"), "line 1: .* UTF-8"),
        (lambda data: b'{"id": 0, "prompt": "a"}', "line 1: not a result"),
        (lambda data: b"my notes", "line 1: not a result"),
    ],
)
def test_a_file_that_is_not_this_runs_is_refused_and_left_alone(out, whole, changed, message):
    out.write_bytes(changed(whole))
    for _ in range(2):  # The first refusal lets go of the lock.
        with pytest.raises(P2PError, match=f"out.jsonl {message}"):
            resume(out)
    assert contents(out.parent) == {out.name: changed(whole)}


def test_only_new_and_changed_rows_run_and_an_answer_returns_with_its_row(read, out, caplog):
    def run(rows, text):
        with ResultWriter(read(rows), out, resume=True) as writer:
            for position in writer.pending:
                writer.finish(position, [Completion(0, text, "stop", [1])], prompt_tokens=1)
        return [json.loads(line) for line in out.read_text().splitlines()]

    a, b, c, d, e = first = [{"id": name, "prompt": name} for name in "abcde"]
    before = run(first, "old")
    edited = [{"id": "z", "prompt": "z"}, e, a | {"label": 5}, b | {"prompt": "B"}, c | {"seed": 1}]
    after = run(edited, "new")
    assert [(line["id"], line["completion"]) for line in after] == [
        *zip("zeabc", ["new", "old", "old", "new", "new"], strict=True)
    ]
    assert after[2]["extra"] == {"label": 5}
    assert "2 rows have changed, and 1 others have no answer" in caplog.text
    assert run([a, b, c, d, e], "never") == before
    assert run(edited, "never") == after


def test_a_kill_while_answers_are_set_aside_loses_none(tmp_path):
    out, others = tmp_path / "run" / "out.jsonl", requests_from_texts(["a", "b", "x", "d", "e"])
    with ResultWriter(others, out) as writer:
        finish(writer, *ALL)
    before = out.read_bytes()
    for path, _ in kills(out, {0, 3, 4}):
        with ResultWriter(others, path, resume=True) as writer:
            assert not writer.pending
        assert path.read_bytes() == before


def test_another_origin_is_refused_by_name_and_without_its_record_too(out):
    other = Origin({"model's weights": "1" * 16}, {"--temperature": "0.7"})
    with ResultWriter(REQUESTS, out) as writer:
        finish(writer, 0, 2)
    before = contents(out.parent)
    named = r"the model's weights and --temperature \(from 0 to 0.7\) changed"
    with pytest.raises(P2PError, match=named):
        ResultWriter(REQUESTS, out, other, resume=True)
    Path(f"{out}.origin").unlink()
    with pytest.raises(P2PError, match=r"another model.*out.jsonl.origin would say which"):
        ResultWriter(REQUESTS, out, other, resume=True)
    assert contents(out.parent) == before
    assert resume(out) == [1, 3, 4]


def test_what_only_a_later_run_knows_of_the_model_binds_the_next(out):
    def run(position, **facts):
        with ResultWriter(REQUESTS, out, ORIGIN.knowing(facts), resume=True) as writer:
            finish(writer, position)

    run(0)
    run(1, template="one")
    run(2)
    with pytest.raises(P2PError, match=r"the template \(from one to two\)"):
        run(3, template="two")


def test_error_records_alone_bind_nothing(read, out):
    with ResultWriter(read([{"prompt": "far too long"}]), out) as writer:
        writer.fail(0, "too long")
    for _ in range(2):
        with ResultWriter(read([{"prompt": "short"}]), out, Origin({}, {}), resume=True) as writer:
            finish(writer, *writer.pending)
    assert json.loads(out.read_text())["prompt"] == "short"


@pytest.mark.parametrize(("then", "now"), [({}, {"seed": 1}), ({"seed": 1}, {"seed": 2})])
def test_a_file_whose_every_row_has_other_sampling_values_is_refused(read, out, then, now):
    with ResultWriter(read([{"prompt": "a"} | then]), out) as writer:
        finish(writer, 0)
    with pytest.raises(P2PError, match=r"other sampling values than p\.jsonl line 1"):
        ResultWriter(read([{"prompt": "a"} | now]), out, resume=True)


@pytest.mark.parametrize("path", [None, Path("-"), Path("/dev/null")])
def test_only_a_file_can_be_resumed(path):
    with pytest.raises(P2PError, match="name their file with --output-file"):
        ResultWriter(REQUESTS, path, resume=True)
