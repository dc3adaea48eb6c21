"""Drawn conversations, saved in three formats, under every chat template that TRL ships."""

import json
import random
import re

import pytest
from helpers import job_of, trl_templates, write_rows

import sft
from plainloop.models.messages import UserError

pytestmark = pytest.mark.slow
MARKERS = re.compile(r"<\|?[\w▁｜|]*[|｜][\w▁｜|]*>|<\w+_of_turn>|\[/?(?:INST|TOOL_\w+)\]")
TOOLS = {"weed": {"bed": "string"}, "water": {"crop": "string", "litres": "integer"}}
MASKS = [{"weight": 0}, {"train": False}, {"loss_mask": 0}]


def conversation(seed, spelling, with_tools, with_thoughts):
    """Each text is a word whose first letters say whose it is: say, think, or read."""
    draw = random.Random(seed)
    words = (f"{n}x" for n in range(100))
    name = draw.choice(list(TOOLS))
    messages = []
    for turn in range(draw.randint(1, 3)):
        messages.append({"role": "user", "content": f"read{next(words)} {spelling} ok"})
        if with_tools and draw.random() < 0.6:
            values = {k: 4 if kind == "integer" else "east" for k, kind in TOOLS[name].items()}
            call = {"function": {"arguments": values, "name": name}, "type": "function"}
            messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
            messages.append({"role": "tool", "content": f"read{next(words)} {spelling} ok"})
        if turn == 0 and draw.random() < 0.5:
            masked = {"role": "assistant", "content": f"read{next(words)}"} | draw.choice(MASKS)
            messages += [masked, {"role": "user", "content": f"read{next(words)}"}]
        messages.append({"role": "assistant", "content": f"say{next(words)} {spelling} ok"})
        if with_thoughts and draw.random() < 0.5:
            messages[-1]["reasoning_content"] = f"think{next(words)}"
    properties = {key: {"description": "d", "type": kind} for key, kind in TOOLS[name].items()}
    parameters = {"properties": properties, "type": "object"}
    schema = {"description": "d", "name": name, "parameters": parameters}
    tools = {"tools": [{"function": schema, "type": "function"}]} if with_tools else {}
    return {"messages": messages} | tools


def saved(rows, path):
    import pandas

    if path.suffix == ".jsonl":
        return write_rows(path, rows)
    frame = pandas.DataFrame(rows)
    frame.to_parquet(path) if path.suffix == ".parquet" else frame.to_csv(path, index=False)
    return path


def test_every_format_teaches_just_the_assistants_text_under_every_template(checkpoint, tmp_path):
    from transformers import AutoTokenizer

    reached = []
    for path in sorted(trl_templates().glob("*.jinja")):
        if path.stem.endswith("_training"):
            continue
        folder = tmp_path / path.stem
        theirs = AutoTokenizer.from_pretrained(checkpoint("llama"))
        theirs.chat_template = path.read_text()
        markers = sorted(set(MARKERS.findall(theirs.chat_template))) + ["<|end|>"]
        theirs.add_tokens(markers, special_tokens=True)
        theirs.save_pretrained(folder)
        config = json.loads((checkpoint("llama") / "config.json").read_text())
        config |= {"vocab_size": len(theirs), "max_position_embeddings": 9999}
        (folder / "config.json").write_text(json.dumps(config))
        cfg = sft.Config(model=str(folder), eval_every=0, max_length=None, out_dir=f"{folder}/run")
        job = job_of(cfg)

        def encoded(rows, name):
            cfg.data = str(saved(rows, folder / name))
            train = sft.read_chats(cfg, job).train
            return [(row.prompt_ids, row.replies[0], row.taught) for row in train]

        # A reply may write its own tags for a thought or a call, so those are not drawn.
        tags = "".join(job.tokenizer.thought_tags)
        markers = [m for m in markers if "tool_call" not in m and m not in tags]
        # A template that has no place for tools or thoughts must refuse them.
        for parts in [(True, True), (True, False), (False, True), (False, False)]:
            rows = [conversation(seed, "".join(markers[:9]), *parts) for seed in range(6)]
            try:
                examples = encoded(rows, "rows.jsonl")
                break
            except UserError as error:
                assert "chat template" in str(error)
        else:
            continue
        reached.append(parts)
        assert encoded(rows, "rows.csv") == examples == encoded(rows, "rows.parquet"), path.stem

        harmless = encoded([conversation(seed, "-", *parts) for seed in range(6)], "plain.jsonl")
        for row, (prompt, reply, taught), plain in zip(rows, examples, harmless, strict=True):
            text = theirs.decode([token for token, on in zip(reply, taught, strict=True) if on])
            words = re.compile(r"(?:say|think|read)\d+x")
            wanted = [word for word in words.findall(str(row)) if not word.startswith("read")]
            assert sorted(words.findall(text)) == sorted(wanted), path.stem
            controls = [
                [token for token in ids if token in theirs.added_tokens_decoder]
                for ids in (prompt + reply, plain[0] + plain[1])
            ]
            assert controls[0] == controls[1], path.stem
    assert len(reached) > 40 and reached.count((True, True)) > 10
