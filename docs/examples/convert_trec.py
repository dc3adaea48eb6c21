"""Turn FOLDER/TREC.train and TREC.test into rows of question and answer, for grpo_trec.yaml.

python docs/examples/convert_trec.py FOLDER
"""

import json
import re
import sys
from pathlib import Path

WORDS = {
    "DESC": "description",
    "ENTY": "thing",
    "ABBR": "abbreviation",
    "HUM": "person",
    "LOC": "place",
    "NUM": "number",
}


def read(path: Path) -> dict[str, str]:
    """{question: its class}. A line reads: NUM:dist How far is it from Denver to Aspen ?"""
    classes = {}
    for line in path.read_text(encoding="latin-1").strip().split("\n"):
        label, question = line.split(" ", 1)
        question = re.sub(r" ([?,.]|'s)", r"\1", question.strip())
        classes[question] = WORDS[label.split(":")[0]]
    return classes


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    test = read(folder / "TREC.test")
    train = {q: word for q, word in read(folder / "TREC.train").items() if q not in test}
    for name, classes in (("trec_train.jsonl", train), ("trec_test.jsonl", test)):
        rows = [json.dumps({"question": q, "answer": word}) + "\n" for q, word in classes.items()]
        (folder / name).write_text("".join(rows))
        print(f"wrote {len(rows)} rows to {folder / name}")
