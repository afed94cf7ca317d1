"""What nodes say to each other, and the state machine of a ring's life. No I/O."""
