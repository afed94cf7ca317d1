"""The ring's messages and decisions: plain values in and out, no I/O."""
