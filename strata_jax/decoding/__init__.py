"""Running a placed model: stages, the pipeline over them, sampling and drafting."""
