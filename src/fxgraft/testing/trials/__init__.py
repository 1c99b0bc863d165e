"""Running a lowered graph, and what took its place, on real values."""
