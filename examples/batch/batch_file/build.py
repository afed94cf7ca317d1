"""Prints an OpenAI batch file that asks each question under each system prompt."""

import csv
import json
from pathlib import Path

STYLES = {"brief": "Answer in a few words.", "teacher": "Explain your answer as a teacher would."}

with Path(__file__).with_name("questions.csv").open(encoding="utf-8", newline="") as file:
    for row in csv.DictReader(file):
        for style, system in STYLES.items():
            messages = [
                {"role": "system", "content": system},
                {"role": "user", "content": row["question"]},
            ]
            request = {
                "custom_id": f"{style}/{row['name']}",
                "method": "POST",
                "url": "/v1/chat/completions",
                "body": {"messages": messages, "temperature": 0, "max_completion_tokens": 48},
            }
            print(json.dumps(request))
