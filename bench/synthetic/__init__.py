"""Models with random weights, from tiny ones for tests to Flash-Next's full size. Their text is noise."""
