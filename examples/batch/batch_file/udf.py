def add_to_system_prompt(row, text):
    # A line of a batch file comes whole, with its request under "body".
    row["body"]["messages"][0]["content"] += f" {text}"
    return row
