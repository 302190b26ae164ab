"""Finding, fetching and mapping model files."""
