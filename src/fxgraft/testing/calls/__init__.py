"""Running the user's calls from one state, and comparing all that they show."""
