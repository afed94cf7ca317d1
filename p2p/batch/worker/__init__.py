"""One worker: sends its rows to a server, and keeps every answer through any kill."""
