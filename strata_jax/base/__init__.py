"""What every layer may use: errors, files, notes, settings, and how things are shown."""
