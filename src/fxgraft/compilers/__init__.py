"""What turns a piece into code: the eager compiler, a function of the user's, or Inductor."""
