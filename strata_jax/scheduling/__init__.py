"""The one loop that serves every request: who runs next, on which pages, and what is kept for later."""
