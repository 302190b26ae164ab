"""HTTP: a file for each protocol, over one kind of job. All but `settings` needs the extra `serve`."""
