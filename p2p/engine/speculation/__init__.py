"""Draft tokens: choosing them at the scheduler, and making them on the last stage."""
