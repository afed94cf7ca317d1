def shout(row):
    return row | {"prompt": row["prompt"] + "!"}
