"""A batch's current answers as one table, in the input's order and in bounded memory."""
