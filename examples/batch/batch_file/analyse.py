"""Compares the system prompts, given the results.jsonl of the file that build.py printed."""

import argparse
import csv
import json
from collections import Counter, defaultdict
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("results", type=Path)
results = parser.parse_args().results

with Path(__file__).with_name("questions.csv").open(encoding="utf-8", newline="") as file:
    answers = {row["name"]: row["answer"] for row in csv.DictReader(file)}

counts = defaultdict(Counter)
with results.open(encoding="utf-8") as file:
    # Results come in the order in which they finished, so the id tells what each answers.
    for result in map(json.loads, file):
        style, name = result["custom_id"].split("/")
        count = counts[style]
        count["asked"] += 1
        if result["error"] or result["response"]["status_code"] != 200:
            count["failed"] += 1
            continue
        body = result["response"]["body"]
        [choice] = body["choices"]
        count["right"] += answers[name].lower() in (choice["message"]["content"] or "").lower()
        count["cut off"] += choice["finish_reason"] == "length"
        count["tokens"] += body["usage"]["completion_tokens"]

columns = ("asked", "right", "cut off", "failed", "tokens")
print(f"{'style':10}" + "".join(f"{column:>9}" for column in columns))
for style, count in sorted(counts.items()):
    print(f"{style:10}" + "".join(f"{count[column]:9}" for column in columns))
