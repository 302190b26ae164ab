"""What the commands share: flags, the terminal and the chat session."""
