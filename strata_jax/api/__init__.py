"""What stands behind the public names: options, results, conversations, inspection and the terminal."""
