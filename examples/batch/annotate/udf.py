INSTRUCTION = """Rate how much a student would learn from this text, from 0 (nothing) to 5 (a lot).

{text}

Answer with one digit."""


def ask_for_score(row, max_characters):
    # Cutting the document keeps the prompt within the model's context.
    content = INSTRUCTION.format(text=row["text"][:max_characters])
    row["messages"] = [{"role": "user", "content": content}]
    return row
