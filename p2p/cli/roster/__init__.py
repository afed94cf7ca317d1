"""`p2p roster`."""

COMMANDS = {"init": "write a roster, and a key for each stage"}
