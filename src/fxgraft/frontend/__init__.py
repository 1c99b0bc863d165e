"""`fg.compile`: what runs each call, named dimensions, and warm starts."""
