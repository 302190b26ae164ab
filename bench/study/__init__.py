"""Studies: a plan of arms, workloads and repetitions, run into a record that others can verify and replay."""
