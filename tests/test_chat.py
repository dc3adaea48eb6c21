"""Nothing in a row is lost on the way to the model. The templates are those of real models."""

import contextlib
import json
import random
import re
from types import SimpleNamespace
from unittest import mock

import pytest
from helpers import VARIED, job_of, prompt_ids, refusal, trl_templates, with_template, write_rows

import grpo
import lm_dpo
import sft
from plainloop.inputs import conversations
from plainloop.inputs.prompt_hashes import hashed, prompts_within, question_key
from plainloop.models import sampler
from plainloop.models.tokenizer import HFTokenizer
from plainloop.plumbing.config import load_config

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Today's weather",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "Its name"}},
            "required": ["city"],
        },
    },
}
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Malmö"}}}


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


CHAT = [said("user", "Hi"), said("assistant", "Hello."), said("user", "Rain in Malmö?")]
WITH_TOOLS = [
    said("user", "Rain in Malmö?"),
    said("assistant", "", tool_calls=[CALL | {"id": "call12345"}]),
    said("tool", "drizzle", name="weather", tool_call_id="call12345"),
]


@pytest.fixture
def prepared(tmp_path, request):
    """prepared(script, rows, ...) -> its Setup, on the char model or under a real template."""

    def prepare(script, rows, *words, template=None):
        words += (f"data={write_rows(tmp_path / 'rows.jsonl', rows)}", f"out_dir={tmp_path}/run")
        if template:
            folder = with_template(request.getfixturevalue("smol"), template, tmp_path)
            words += (f"model={folder}",)
        (tmp_path / "config.yaml").write_text("task: lookup\neval_every: 0\nrewards: {}")
        if script is grpo and not any(word.startswith("rewards") for word in words):
            words += ("rewards={answer: 1}",)
        return set_up(script, load_config(script.Config, [f"{tmp_path}/config.yaml", *words]))

    return prepare


def set_up(script, cfg):
    job = job_of(cfg)
    encoder = job.encoder
    if script is sft:
        sft.read_chats(cfg, job)
    elif script is lm_dpo:
        job.read_preferences()
        job.training_pairs(None)
    elif script is grpo:
        grpo.read_setup(cfg, job)
    else:
        job.read_setup()
    data = job.data
    return SimpleNamespace(
        train=data.train, held_out=data.held_out, encoder=encoder, tokenizer=encoder.tokenizer
    )


def text_of(setup, ids):
    return setup.tokenizer.decode(ids, keep_special=True)


@pytest.mark.slow
def test_ids_equal_those_of_transformers_for_every_template_that_trl_ships(smol):
    from transformers import AutoTokenizer

    theirs, ours = AutoTokenizer.from_pretrained(smol), HFTokenizer(smol)
    thought = said("assistant", "Yes.", reasoning_content="Clouds.", thinking="Clouds.")
    cases = [
        ([said("system", "Be brief."), *CHAT], {}),
        (CHAT, {"enable_thinking": False}),
        (WITH_TOOLS, {"tools": [WEATHER]}),
        ([*CHAT, thought, said("user", "Sure?")], {}),
    ]
    compared = 0
    for path in sorted(trl_templates().glob("*.jinja")):
        if path.stem.endswith("_training"):
            continue
        ours.template = ours.hf.chat_template = path.read_text()
        for messages, arguments in cases:
            try:
                expected = theirs.apply_chat_template(
                    messages,
                    chat_template=path.read_text(),
                    add_generation_prompt=True,
                    return_dict=False,
                    **arguments,
                )
            except Exception:  # not every template takes a system turn, or tools
                continue
            assert prompt_ids(ours, messages, **arguments) == expected, path.stem
            compared += 1
    assert compared > 350


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("smollm2", ["Hello.<|im_end|>", "Yes.<|im_end|>"]),
        ("qwen3", ["Hello.<|im_end|>", "<think>\n\n</think>\n\nYes.<|im_end|>"]),
        ("llama3", ["Hello.<|eot_id|>", "Yes.<|eot_id|>"]),
    ],
)
def test_sft_teaches_every_reply_with_its_end_token_and_nothing_else(
    template, expected, smol, tmp_path
):
    from transformers import AutoTokenizer

    theirs = AutoTokenizer.from_pretrained(with_template(smol, template, tmp_path))
    theirs.add_tokens(
        ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"], special_tokens=True
    )
    theirs.save_pretrained(tmp_path / template)
    config = json.loads((smol / "config.json").read_text()) | {"vocab_size": len(theirs)}
    (tmp_path / template / "config.json").write_text(json.dumps(config))
    messages = [said("system", "Say Yes."), *CHAT, said("assistant", "Yes.")]
    data = write_rows(tmp_path / "rows.jsonl", [{"messages": messages}])
    words = [f"model={tmp_path / template}", f"data={data}", "eval_every=0"]
    setup = set_up(sft, load_config(sft.Config, ["sft_hf", *words, f"out_dir={tmp_path}/r"]))
    [example] = setup.train
    whole = theirs.apply_chat_template(messages, return_dict=False)
    assert example.prompt_ids + example.replies[0] in (whole, whole[:-1])  # less a last line break
    shown = setup.encoder.marked(example.replies[0], example.taught)
    assert re.findall(r"(?s)\[\[(.*?)\]\]", shown) == expected


@pytest.mark.slow
def test_sharegpts_calls_are_taught_and_its_observations_are_not(prepared):
    turns = [("human", "Rain?"), ("function_call", json.dumps(CALL["function"]))]
    turns += [("observation", "drizzle"), ("gpt", "A little.")]
    row = {"conversations": [{"from": who, "value": text} for who, text in turns]}
    row |= {"tools": json.dumps([WEATHER["function"]]), "system": "You forecast."}
    setup = prepared(sft, [row], template="qwen2_5")
    [example] = setup.train
    shown = text_of(setup, example.prompt_ids)
    shown += setup.encoder.marked(example.replies[0], example.taught)
    assert "You forecast." in shown and "Today's weather" in shown and "drizzle" in shown
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Malmö"}}\n</tool_call>'
    assert re.findall(r"(?s)\[\[(.*?)<\|im_end\|>\]\]", shown) == [call, "A little."]


@pytest.mark.parametrize(
    ("row", "shown"),
    [
        ({"prompt": "a", "completion": "b"}, "a[[b<eos>]]"),
        ({"question": "a", "answer": 7}, "a[[7<eos>]]"),
        ({"instruction": "a", "input": "b", "output": "c"}, "a\n\nb[[c<eos>]]"),
        ({"text": "abc"}, "a[[bc<eos>]]"),
    ],
)
def test_sft_layouts(row, shown, prepared, capsys):
    prepared(sft, [row])
    assert shown.replace("\n", "\n    ") in capsys.readouterr().out


def test_sft_cuts_and_drops_long_rows_with_a_count(prepared, capsys):
    rows = [{"prompt": "a" * n, "completion": "bbbb"} for n in (2, 6, 7, 9)]
    assert [
        len(example.prompt_ids + example.replies[0])
        for example in prepared(sft, rows, "max_length=8", "max_dropped=0.8").train
    ] == [7, 8, 8]
    warned = capsys.readouterr().err
    assert "2 cut to max_length=8" in warned and "1 dropped" in warned


@pytest.mark.parametrize("script", [sft, lm_dpo, grpo])
def test_an_unread_column_is_named_and_prompt_template_brings_it_in(script, prepared, capsys):
    row = {"Story": "Ann has 3 figs.", "question": "How many?"}
    row |= {"chosen": "3", "rejected": "4"} if script is lm_dpo else {"answer": "3"}
    prepared(script, [row])
    assert "nothing reads the column story" in capsys.readouterr().err
    prepared(script, [row], r"prompt_template={story}\n{question}")
    shown = capsys.readouterr()
    assert "nothing reads" not in shown.err and "Ann has 3 figs.\n    How many?[[" in shown.out


def test_options_get_letters_and_an_index_means_its_letter(prepared):
    row = {"q": "Pick.", "options": ["fig", "yam", "oat"], "gold": {"index": 1}}
    setup = prepared(grpo, [row], r"prompt_template={q}\n{options}", "answer_column=gold.index")
    assert text_of(setup, setup.train[0].prompt_ids) == "Pick.\nA. fig\nB. yam\nC. oat"
    assert setup.train[0]["answer"] == "B"
    assert "did you mean options" in refusal(prepared, grpo, [row], "prompt_template={option}")


def test_pictures_and_verdicts_are_refused(prepared):
    row = {"prompt": "What is this?", "answer": "a fig", "image": "fig.png"}
    assert "ignore_columns=[image]" in refusal(prepared, grpo, [row])
    assert len(prepared(grpo, [row], "ignore_columns=[image]").train) == 1
    row = {"prompt": "Greet me.", "completion": "Go away.", "label": False}
    assert "good or bad" in refusal(prepared, grpo, [row])


def test_verls_rows_have_their_answer(prepared):
    row = {"prompt": [said("user", "6 * 7?")], "reward_model": {"ground_truth": "42"}}
    assert prepared(grpo, [row]).train[0]["answer"] == "42"


@pytest.mark.slow
@pytest.mark.parametrize(
    "row",
    [
        {"system": "Be kind.", "question": "Hi", "chosen": "Good day", "rejected": "What"},
        {"system_prompt": "Be kind.", "prompt": [said("user", "Hi")]}
        | {"chosen": [said("assistant", "Good day")], "rejected": [said("assistant", "What")]},
        {"input": {"messages": [said("developer", "Be kind."), said("user", "Hi")]}}
        | {"preferred_output": [said("assistant", "Good day")]}
        | {"non_preferred_output": [said("assistant", "What")]},
        {
            "messages": [
                said("system", "Be kind."),
                said("user", "Hi"),
                said("assistant", "Good day"),
            ]
        }
        | {"rejected_response": "What"},
    ],
    ids=["orca", "system_prompt", "openai", "ms-swift"],
)
def test_pair_layouts_keep_their_system_text(row, prepared, capsys):
    setup = prepared(lm_dpo, [row], template="qwen2_5")
    [pair] = setup.train
    assert text_of(setup, pair.prompt_ids).startswith("<|im_start|>system\nBe kind.<|im_end|>")
    assert [text_of(setup, ids).split("<")[0] for ids in pair.replies] == [
        "Good day",
        "What",
    ]
    assert "nothing reads" not in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("content", [None, ""])
def test_a_reply_may_be_a_tool_call(content, prepared):
    row = {"prompt": CHAT, "tools": [WEATHER], "rejected": [said("assistant", "No idea.")]}
    row["chosen"] = [said("assistant", content, tool_calls=[CALL])]
    setup = prepared(lm_dpo, [row], template="qwen2_5")
    [pair] = setup.train
    assert "Today's weather" in text_of(setup, pair.prompt_ids)
    assert '"city": "Malmö"' in text_of(setup, pair.replies[0])


@pytest.mark.slow
def test_a_trained_reply_keeps_its_reasoning(prepared):
    row = {
        "prompt": "6 * 7?",
        "chosen": "<think>Six sevens.</think>42",
        "rejected": "<think>Add.</think>13",
    }
    setup = prepared(lm_dpo, [row], template="deepseek_r1_distill")
    [pair] = setup.train
    whole = text_of(setup, pair.prompt_ids + pair.replies[0])
    assert (
        "Six sevens.</think>42" in text_of(setup, pair.replies[0]) and whole.count("<think>") == 1
    )


@pytest.mark.slow
def test_template_arguments_are_booleans_and_a_rows_own_win(prepared):
    rows = [{"prompt": "a"}, {"prompt": "b", "chat_template_kwargs": {"enable_thinking": True}}]
    words = ["chat_template_kwargs={enable_thinking: false}", VARIED]
    setup = prepared(grpo, rows, *words, template="qwen3")
    assert ["</think>" in text_of(setup, problem.prompt_ids) for problem in setup.train] == [
        True,
        False,
    ]


@pytest.mark.slow
def test_what_a_template_leaves_out_is_refused(prepared):
    def phi3(row):
        return prepared(grpo, [row], VARIED, template="phi3")

    assert "leaves out its tools" in refusal(phi3, {"prompt": CHAT, "tools": [WEATHER]})
    assert "leaves out its" in refusal(phi3, {"prompt": WITH_TOOLS})


@pytest.mark.slow
def test_only_turn_markers_mean_that_a_prompt_is_formatted(prepared, capsys):
    prompts = ["What does <filename> mean?", *["<|im_start|>user\nHi<|im_end|>\n"] * 2]
    setup = prepared(grpo, [{"prompt": prompt} for prompt in prompts], VARIED, template="smollm2")
    first, second, _ = (text_of(setup, problem.prompt_ids) for problem in setup.train)
    assert first.endswith("assistant\n") and second == prompts[1]
    assert "2 taken as already formatted" in capsys.readouterr().err


@pytest.mark.slow
def test_the_templates_end_of_turn_stops_sampling_and_rewards_see_special_tags(smol, tmp_path):
    folder = with_template(smol, "qwen2_5_base", tmp_path)
    for name, change in (
        ("config", {"eos_token_id": 0}),
        ("tokenizer_config", {"eos_token": "<|endoftext|>"}),
    ):
        path = folder / f"{name}.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | change))
    tokenizer = HFTokenizer(folder)
    ids = tokenizer.encode("<filename>a<|im_end|>more")
    reply = sampler.completion(tokenizer, [], ids, [0.0] * len(ids), [0.0] * len(ids))
    assert (reply.text, reply.finished) == ("<filename>a", True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["smol", "distilgpt2"])
def test_token_ends_are_the_tokenizers_own_offsets(name, request):
    tokenizer = HFTokenizer(request.getfixturevalue(name))
    assert tokenizer.is_byte_level
    words = [" the", "ing", "\n", "  ", "é", "e\u0301", "漢字", "🙂", "\u00ad", "’", tokenizer.eos]
    words += map(chr, range(0x80, 0x180))
    draw = random.Random(0)
    for _ in range(300):
        text = "".join(draw.choices(words, [30] * 11 + [1] * 256, k=draw.randrange(12)))
        theirs = tokenizer.hf.backend_tokenizer.encode(text, add_special_tokens=False)
        assert tokenizer.split(text) == (theirs.ids, [end for _, end in theirs.offsets])


def as_chat(turns):
    pairs = [[said("user", question), said("assistant", reply)] for question, reply in turns]
    return {"messages": sum(pairs, [])}


def as_history(turns):
    return {"history": turns[:-1], "instruction": turns[-1][0], "output": turns[-1][1]}


@pytest.mark.parametrize("lengths", [(3, 1, 2), (1, 3), (5, 2), (2, 6, 4)])
@pytest.mark.parametrize("layout", [as_chat, as_history])
def test_a_chat_that_was_saved_as_it_grew_is_held_out_whole(layout, lengths, prepared):
    chats = [[[f"q{chat}.{turn}", f"<{chat}>"] for turn in range(6)] for chat in range(40)]
    rows = [layout(turns[:length]) for length in lengths for turns in chats]
    setup = prepared(sft, rows, "eval_every=1")
    held, trained = ([row["completion"] for row in part] for part in (setup.held_out, setup.train))
    assert len(held) == len(lengths) * len(set(held)) > 0
    assert not set(held) & set(trained)


def test_a_common_opening_does_not_make_one_problem_of_many_chats(prepared):
    hello = ["Hi", "Hello."]
    rows = [as_chat([hello])] + [as_chat([hello, [f"q{chat}", "a"]]) for chat in range(39)]
    assert 1 < len(prepared(sft, rows, "eval_every=1").held_out) < 10


def test_an_opening_that_several_chats_teach_is_not_held_out(prepared):
    openings = [[f"q{chat}", "a"] for chat in range(60)]
    rows = [as_chat([opening]) for opening in openings]
    rows += [as_chat([opening, [word, "b"]]) for opening in openings for word in ("more", "why")]
    assert {row["completion"] for row in prepared(sft, rows, "eval_every=1").held_out} == {"b"}


def test_the_prompts_within_a_chat_hash_as_they_would_alone():
    turns = [said("assistant", "Hi"), said("user", 'a "b" é'), said("assistant", "c")]
    turns += [said("tool", "d"), said("assistant", "e"), said("user", "f")]
    alone = [hashed(question_key({"prompt": turns[:length]})) for length in (2, 4)]
    assert prompts_within({"prompt": turns}) == alone
    assert prompts_within({"prompt": "text"}) == prompts_within({}) == []


def test_answer_column_names_the_taught_reply_of_a_pair(prepared):
    rows = [{"prompt": "q", "chosen": "good", "rejected": "bad", "edited": "best"}]
    assert prepared(sft, rows, "answer_column=edited").train[0]["completion"] == "best"
    assert prepared(sft, rows, "answer_column=chosen").train[0]["completion"] == "good"


def long_chat(rounds, kind):
    messages = [said("system", "Be brief."), said("user", "Begin.")]
    for n in range(rounds):
        thought = {"reasoning_content": f"Thought {n}."} if kind == "thoughts" else {}
        if kind == "only tools" or (kind == "tools" and n % 3 == 0):
            messages += WITH_TOOLS[1:]
        if kind != "only tools":
            messages += [said("assistant", f"Reply {n}.", **thought), said("user", f"Ask {n}?")]
    return [*messages, said("assistant", "Done.")]


@pytest.mark.slow
def test_skipping_a_long_chats_middle_changes_nothing_under_any_template(smol, monkeypatch):
    tokenizer, compared = HFTokenizer(smol), 0
    for path in sorted(trl_templates().glob("*.jinja")):
        tokenizer.template = tokenizer.hf.chat_template = path.read_text()
        for kind in ("plain", "thoughts", "tools", "only tools"):
            results = []
            for latest in (1000, conversations.Marked.LATEST):  # the first never skips
                with monkeypatch.context() as patch, contextlib.suppress(ValueError):
                    patch.setattr(conversations.Marked, "LATEST", latest)
                    results.append(conversations.by_marks(tokenizer, long_chat(8, kind), {}))
            assert results[:1] == results[1:], (path.stem, kind)
            compared += bool(results)
    assert compared > 300


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "thoughts", "only tools"])
def test_the_messages_that_are_rendered_grow_as_the_turns_do(kind, smol, tmp_path):
    tokenizer, rendered = HFTokenizer(with_template(smol, "qwen3", tmp_path)), []
    for rounds in (20, 80):
        with mock.patch.object(tokenizer, "render", wraps=tokenizer.render) as render:
            conversations.read_and_taught(tokenizer, long_chat(rounds, kind), {})
        rendered.append(sum(len(call.args[0]) for call in render.call_args_list))
    assert rendered[1] < 4.2 * rendered[0]
