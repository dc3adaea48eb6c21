"""Write the tutorial's two datasets beside this file: python docs/examples/make_times.py

times.csv has a time in words, and that time on the 24-hour clock. time_pairs.csv has the same
prompts, with the right time as `chosen` and a likely slip as `rejected`.
"""

import csv
import itertools
import random
from pathlib import Path

HOURS = "one two three four five six seven eight nine ten eleven".split()
MINUTES = {5: "five", 10: "ten", 15: "quarter", 20: "twenty", 25: "twenty-five"}


def clock(minutes):
    return f"{minutes // 60 % 24:02}:{minutes % 60:02}"


def wordings(hour, offset):
    """The ways to say `offset` minutes after `hour` o'clock. The offset may be negative."""
    name = HOURS[hour % 12 - 1]
    if offset == 0:
        starts = [name]
    elif offset == 30:
        starts = [f"half past {name}"]
    else:
        links = ["past", "after"] if offset > 0 else ["to", "before"]
        starts = [f"{MINUTES[abs(offset)]} {link} {name}" for link in links]
    part = "morning" if hour < 12 else "afternoon" if hour < 18 else "evening"
    ends = ["am" if hour < 12 else "pm", f"in the {part}"]
    return [f"{start} {end}" for start in starts for end in ends]


def make_rows():
    rng = random.Random(0)
    rows = []
    for hour, offset in itertools.product([*range(1, 12), *range(13, 24)], range(-25, 35, 5)):
        time = 60 * hour + offset
        slips = [time + 12 * 60, time + 60]  # am for pm or the reverse; an hour late
        if offset % 30:
            slips.append(60 * hour - offset)  # "past" for "to", or the reverse
        for prompt in wordings(hour, offset):
            rows.append([prompt, clock(time), clock(rng.choice(slips))])
    rng.shuffle(rows)
    return rows


def write(path, rows):
    with open(path, "w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


if __name__ == "__main__":
    rows = make_rows()
    folder = Path(__file__).parent
    write(folder / "times.csv", [["prompt", "answer"], *[row[:2] for row in rows]])
    write(folder / "time_pairs.csv", [["prompt", "chosen", "rejected"], *rows])
