"""Building an engine and running it: the loop, the runner, the stages and their state."""
