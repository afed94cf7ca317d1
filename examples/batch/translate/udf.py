def ask_for_translation(row, language):
    row["messages"] = [
        {"role": "user", "content": f"Translate into {language}: {row['text']}"},
        # The model goes on from the open quote, so it has no room for a preamble.
        {"role": "assistant", "content": f'The {language} translation is: "'},
    ]
    return row
