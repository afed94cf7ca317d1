"""The node, which holds the links and keeps the workers running, and the process supervisor."""
