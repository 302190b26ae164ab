"""Tool calls: how each family of models writes them, and the grammar that holds them to their schemas."""
