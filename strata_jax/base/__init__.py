"""What every layer may use: errors, files, notices, settings, and how things are shown."""
