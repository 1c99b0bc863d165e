"""Following each graph through the stages, and checking sites and passes on the way."""
