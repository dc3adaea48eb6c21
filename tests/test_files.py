"""Shards, plain text, and cells that hold lists."""

import copy
import gzip
import json

import pytest
from helpers import read_rows, refusal, write_rows

from plainloop.inputs.row import Row


def prompts(name):
    return [row["prompt"] for row in read_rows(name)]


@pytest.fixture
def shards(tmp_path):
    (tmp_path / "data").mkdir()
    write_rows(tmp_path / "data/train-1.jsonl", [{"prompt": "c"}])
    write_rows(tmp_path / "data/train-0.jsonl", [{"prompt": "a"}, {"prompt": "b"}])
    (tmp_path / "data/train-2.jsonl.gz").write_bytes(gzip.compress(b'{"prompt": "d"}'))
    for name in ("README.md", ".gitattributes", "data/_SUCCESS"):
        (tmp_path / name).write_text("not data")
    return tmp_path


def test_a_folder_or_a_pattern_is_read_in_the_order_of_the_names(shards):
    assert prompts(shards) == prompts(shards / "data/train-*") == list("abcd")
    assert prompts(shards / "**/*.jsonl") == list("abc")
    assert read_rows(shards)[2].where == f"{shards}/data/train-1.jsonl, line 1"


@pytest.mark.parametrize("stranger", ["data/test-0.jsonl", "dataset_info.json"])
def test_a_folder_with_more_than_one_set_is_refused(shards, stranger):
    write_rows(shards / stranger, [{"prompt": "x"}])
    shown = refusal(read_rows, shards)
    assert stranger in shown and "pattern" in shown


def test_nothing_to_read_is_refused_by_key(tmp_path):
    assert refusal(read_rows, tmp_path, "eval_data").startswith("eval_data: no file")
    assert refusal(read_rows, tmp_path / "*.csv").startswith("data: no file")


def test_a_real_name_is_not_taken_for_a_pattern(tmp_path):
    assert prompts(write_rows(tmp_path / "rows[1].jsonl", [{"prompt": "a"}])) == ["a"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_text_file_has_a_prompt_on_each_line(encoding, tmp_path):
    lines = ['[INST] Say "é", twice', "{x} is what?", "One; two,\tthree\u2028four"]
    (tmp_path / "a.txt").write_bytes("\r\n\r\n".join(lines).encode(encoding))
    assert prompts(tmp_path / "a.txt") == lines
    assert read_rows(tmp_path / "a.txt", lines_as="text")[2] == {"text": lines[2]}
    assert read_rows(tmp_path / "a.txt")[2].where.endswith("line 5")


@pytest.mark.parametrize(
    "text",
    [
        "prompt\tanswer\na\t1\n",
        "My title\nprompt\tanswer\na\t1\n",
        "prompt,answer\na,1\n",
        '{"prompt": "a", "answer": "1"}\n',
        '[\n {"prompt": "a", "answer": "1"}]',
    ],
)
def test_a_table_or_json_may_be_named_txt(text, tmp_path):
    (tmp_path / "a.txt").write_text(text)
    assert read_rows(tmp_path / "a.txt") == [{"prompt": "a", "answer": "1"}]


def test_a_prompt_that_looks_like_a_header_loses_no_line(tmp_path):
    lines = ["Name a bird.", "Define: idea, problem, plan", "Name a fish."]
    (tmp_path / "a.txt").write_text("\n".join(lines))
    assert prompts(tmp_path / "a.txt") == lines


def test_a_txt_file_is_a_table_if_a_key_names_one_of_its_columns(tmp_path):
    (tmp_path / "a.txt").write_text("Body;Ask\nx;y\nthe;question\n")
    assert read_rows(tmp_path / "a.txt", columns=["Ask"])[0] == {"body": "x", "ask": "y"}
    assert prompts(tmp_path / "a.txt") == ["Body;Ask", "x;y", "the;question"]


def test_what_a_table_leaves_unread_is_named(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("Title\n,prompt,\n0,a,\n1,b,note\n2,c,note\n3,d,\n4,e,\n5,f,\n")
    assert prompts(tmp_path / "a.csv") == list("abcdef")
    shown = capsys.readouterr()
    assert "line 2 is the header" in shown.out
    assert shown.err.count("no name") == 1 and "line 4" in shown.err


def cell(tmp_path, column, text):
    quoted = text.replace('"', '""')
    (tmp_path / "a.csv").write_text(f'prompt,{column}\nq,"{quoted}"\n')
    return read_rows(tmp_path / "a.csv")[0]


def test_a_cell_of_quoted_answers_is_a_list(tmp_path):
    names = ["Rome", "l'Urbe"]
    for text in (str(names), json.dumps(names)):
        assert cell(tmp_path, "answer", text).text_or_list("answer") == names
        assert Row({"answer": text}, "JSON").text_or_list("answer") == text
    for text in ("[2, 5]", "['a', 1]", "['a'] is a list"):
        assert cell(tmp_path, "answer", text).text_or_list("answer") == text


@pytest.mark.parametrize("text", ["['up' 'down']", "['up'\n \"it's down\"]"])
def test_a_list_without_commas_is_refused_and_not_glued(text, tmp_path):
    row = cell(tmp_path, "responses", text)
    for read in (row.text_or_list, row.decoded):
        assert "line 2: responses is a list with no commas" in refusal(read, "responses")


def test_quotes_inside_a_string_are_not_a_missing_comma(tmp_path):
    replies = ['say "a" "b"', "fine"]
    assert cell(tmp_path, "responses", str(replies)).decoded("responses") == replies


def test_a_cell_may_hold_a_mapping(tmp_path):
    assert cell(tmp_path, "extra", "{'on': False}").decoded("extra") == {"on": False}
    assert "extra looks like a mapping" in refusal(cell(tmp_path, "extra", "{on").decoded, "extra")


def test_a_copy_of_a_row_knows_where_it_came_from(tmp_path):
    row = cell(tmp_path, "Answer", "1")
    row.thinking = True
    twin = copy.deepcopy(row)
    assert (twin, twin.where, twin.spelled, twin.thinking) == (row, row.where, row.spelled, True)


def test_a_stray_quote_does_not_join_the_rows_of_a_tsv(tmp_path):
    path = tmp_path / "rows.tsv"
    path.write_text('prompt\tanswer\n"Go, he said\t1\nplain\t2\nsix inches is 6"\t3\nlast\t4\n')
    shown = refusal(read_rows, path)
    assert "line 2" in shown and "joins several rows" in shown
    path.write_text('prompt\tanswer\n"two\nlines"\t1\n"def f():\n\treturn"\t"a\n\tb"\n')
    assert prompts(path) == ["two\nlines", "def f():\n\treturn"]
