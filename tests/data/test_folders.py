import gzip

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from p2p.data.rows import Rows
from p2p.data.spec import Data


def numbered(texts):
    return [(str(at), text) for at, text in enumerate(texts)]


def test_a_folder_of_text_files_is_read_in_order(write, prompts, requests, tmp_path):
    write(gzip.compress(b'"c"\n'), "lang=fr/0.jsonl.gz")
    write('[{"prompt": "a"}, {"prompt": "b"}]', "lang=en/0.json")
    for name in ("_draft.jsonl", ".hidden/0.jsonl", "README.md"):
        write('"left out"', name)
    assert prompts(tmp_path) == numbered("abc")
    last = requests(tmp_path)[-1]
    assert (last.where, last.extra) == ("lang=fr/0.jsonl.gz line 1", {"lang": "fr"})


def test_a_folder_of_two_formats_needs_a_choice(write, prompts, refusal, tmp_path):
    write("prompt\na\n", "0.csv")
    write("b\n", "deep/1.txt")
    assert '(found "csv", "text")' in refusal(tmp_path)
    assert prompts(tmp_path, kind="text") == numbered("b")
    assert prompts(tmp_path / "*.csv") == numbered("a")
    assert prompts(tmp_path / "**") == numbered("ab")
    assert "does not exist" in refusal(tmp_path / "*.jsonl")


def test_a_name_with_brackets_is_no_glob(write, prompts):
    write('"other"', "a1.jsonl")
    assert prompts(write('"mine"', "a[1].jsonl")) == numbered(["mine"])


@pytest.mark.parametrize("pattern", ["", "**/*.parquet"])
def test_a_linked_subfolder_is_read_once(pattern, prompts, tmp_path):
    for folder, text in (("rows/a", "a"), ("elsewhere", "b")):
        (tmp_path / folder).mkdir(parents=True)
        pq.write_table(pa.table({"prompt": [text]}), tmp_path / folder / "0.parquet")
    (tmp_path / "rows/b").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "rows/loop").symlink_to(".")
    assert prompts(tmp_path / "rows" / pattern) == numbered("ab")


def test_a_link_to_nothing_is_not_passed_over(write, refusal, tmp_path):
    write('"a"')
    (tmp_path / "more").symlink_to("unmounted")
    assert "more is a link to nothing" in refusal(tmp_path)


def test_moving_the_end_of_one_file_to_the_next_is_a_change(write, tmp_path):
    found = set()
    for first, second in (("a", "bc"), ("ab", "c")):
        write(first, "0.txt")
        write(second, "1.txt")
        found.add(Rows(Data(str(tmp_path), "m")).fingerprint()["input"])
    assert len(found) == 2
