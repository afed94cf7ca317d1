"""A node in a pool: a member, or the leader, which is a member too."""
