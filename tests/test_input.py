"""Data files and configs as people save them."""

import csv
import gzip
import io
import json
import sys
import tracemalloc

import pytest
from helpers import SCRIPTS, arguments, read_rows, refusal, run

import grpo
from plainloop.inputs import file_formats as files
from plainloop.models import loading
from plainloop.models.audio import loading as audio
from plainloop.plumbing.config import load_config
from plainloop.plumbing.display import show_sample
from plainloop.plumbing.launch import launch

ROWS = [{"prompt": 'é, "q"; a\u2028b\nc', "answer": "007"}, {"prompt": "1e5", "answer": "true"}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("prompt", "answer")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(
        [header, *(row.values() for row in ROWS)]
    )
    return text.getvalue()


TEXTS = {
    "a.jsonl": JSONL,
    "blank.jsonl": "\n" + JSONL.replace("}\n", "}\n \n"),
    "array.json": json.dumps(ROWS, indent=2),
    "lines.json": JSONL,
    "was.csv.jsonl": JSONL,
    "a.csv": table(),
    "a.tsv": table("\t"),
    "semicolons.csv": table(";"),
    "title.csv": "My questions, final\nQuestion;\n\n" + table(";") + ";\n\n",
    "names.csv": "sep=,\n" + table(header=(" Prompt", "ANSWER ")),
}


@pytest.mark.parametrize("name", TEXTS)
def test_every_way_of_saving_gives_the_same_rows(name, tmp_path):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"):
        for newline in ("\n", "\r\n"):
            data = TEXTS[name].replace("\n", newline).encode(encoding)
            for path, content in (
                (tmp_path / name, data),
                (tmp_path / f"{name}.gz", gzip.compress(data)),
            ):
                path.write_bytes(content)
                assert read_rows(path) == ROWS, (encoding, newline)


def test_a_space_after_every_comma_is_not_data(tmp_path):
    (tmp_path / "a.csv").write_text('answer, prompt\n1, "a,b"\n')
    (tmp_path / "b.csv").write_text("answer,prompt\n1, a\n")
    assert [read_rows(tmp_path / name)[0]["prompt"] for name in ("a.csv", "b.csv")] == ["a,b", " a"]


@pytest.mark.slow
def test_parquet(tmp_path, monkeypatch):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    assert read_rows(tmp_path / "a.parquet") == ROWS
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    assert ".[parquet]" in refusal(read_rows, tmp_path / "a.parquet")


BROKEN = [
    ("a.json", b'[{"prompt": "a"},\n\n{"prompt": "b"\n{"prompt": "c"}]', "line 3: not JSON"),
    ("a.csv", b"prompt,Prompt\na,b\n", "line 1: the column prompt appears twice"),
    ("a.jsonl", b'{"a": ' + b"[" * 100_000, "nested deeper"),
    ("a.jsonl", b'{"a": ' + b"[" * 40 + b"]" * 40 + b"}", "nested deeper"),
    ("a.json", b'[{"prompt": "a"},\n', "never closed"),
    ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-9], "cut short"),
    ("a.csv", b'prompt,answer\n"open,1\nnext,2\n', "line 2: unexpected end"),
    ("a.xlsx", b"PK\x03\x04", "save it as CSV"),
]


@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=[case[2] for case in BROKEN])
def test_a_broken_file_is_named_with_its_line(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert name in (shown := refusal(read_rows, tmp_path / name)) and message in shown


@pytest.mark.parametrize(
    ("name", "start"),
    [("a.jsonl", b'{"prompt": "'), ("a.json", b'[{"prompt": "'), ("a.csv", b"prompt\n")],
)
def test_a_huge_row_is_refused_without_being_held(name, start, tmp_path):
    (tmp_path / name).write_bytes(
        gzip.compress(start) + gzip.compress(b"x" * 10**7) * 200
    )  # 2 GB unpacked
    tracemalloc.start()
    message, peak = refusal(read_rows, tmp_path / name), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "longer than the limit" in message and peak < 100e6


def test_rows_that_straddle_the_read_buffer(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_ROW", 64)
    rows = [{"prompt": "x" * (i % 40)} for i in range(300)]
    (tmp_path / "a.json").write_text("[" + ",\n".join(map(json.dumps, rows)) + "]")
    assert (read := read_rows(tmp_path / "a.json")) == rows and read[-1].where.endswith("line 300")


def load(tmp_path, text, *words):
    (tmp_path / "c.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_config(grpo.Config, [str(tmp_path / "c.yaml"), f"out_dir={tmp_path}/run", *words])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_values_are_read_by_type(encoding, tmp_path):
    text = "lr: 1e-5\r\nsteps: 1e3\r\nchat: false\r\nsystem_prompt: 007\r\n"
    text += "rewards: {a: 1, b: 2}\r\nlora_targets: [x]\r\n"
    cfg = load(
        tmp_path,
        text.encode(encoding),
        "rewards={c.py:f: 3}",
        "lora_targets=[q, v]",
        "prompt=a: {b} #1",
        "explore=Yes",
        "mode=sample",
    )
    assert (cfg.lr, cfg.steps, cfg.chat, cfg.system_prompt, cfg.explore) == (
        1e-5,
        1000,
        "false",
        "007",
        True,
    )
    assert (cfg.rewards, cfg.lora_targets, cfg.prompt) == ({"c.py:f": 3}, ["q", "v"], "a: {b} #1")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("grop_size: 4", "unknown key grop_size (did you mean group_size?)"),
        ("lr: 1\nseed: 1\nlr: 2", "line 3: the key lr is given twice"),
        ("steps: 2.5", "steps must be a whole number"),
        ("steps: 0", "steps must be a whole number, 1 or more"),
        ("lr: nan", "lr must be a finite number"),
        ("top_p: 1.5", "top_p must be"),
        ("mode: trian", "mode must be one of train, eval"),
        ("rewards: {a: b}", "rewards: a must be a finite number"),
        ("temperature: 0", "temperature must be above 0"),
        ("a: [1\nb: 2", "line 2: not valid YAML"),
        ("- 1", "key: value"),
        ("lr: !!python/object/apply:os.getcwd []", "lr must be"),
    ],
)
def test_a_bad_config_is_refused_by_name(text, message, tmp_path):
    assert message in refusal(load, tmp_path, text)


@pytest.mark.parametrize("script", SCRIPTS)
def test_mistakes_are_refused_before_any_model_loads(script, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "load_model", None)
    monkeypatch.setattr(audio, "prepare", None)
    (tmp_path / "rows.jsonl").write_text('{"prompt": "a", "answer": "b"}\n{"body": "b"}\n')
    message = refusal(run, script, tmp_path / "run", f"data={tmp_path}/rows.jsonl")
    assert "no prompt" in message and "rows.jsonl, line 2" in message
    for key in (
        "data",
        "eval_data",
        "model",
        "task",
        "device",
        "weights" if script.startswith("flow") else "adapter",
    ):
        assert refusal(run, script, tmp_path / "run", f"{key}=./no/such/thing").startswith(key)
    (tmp_path / "rows.jsonl").write_text("")
    assert "has no rows" in refusal(run, script, tmp_path / "run", f"data={tmp_path}/rows.jsonl")
    gone = refusal(run, script, tmp_path / "run", "rewards={gone.py:f: 1}")
    assert ("no rewards" if script == "sft" else "no Python file") in gone
    assert not (tmp_path / "run").exists()


def test_the_command_line_shows_one_message_and_no_traceback(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["grpo.py", *arguments("grpo", tmp_path, "lr=fast")])
    with pytest.raises(SystemExit, match="^error: lr must be a finite number, not 'fast'$"):
        launch(grpo.main, grpo.Config)


def test_model_text_cannot_command_the_terminal(capsys):
    show_sample({"completion": "a\x1b]0;title\x07\r\x9b2J\u202e"})
    assert capsys.readouterr().out.strip() == r"completion: a\x1b]0;title\x07\r\x9b2J\u202e"
