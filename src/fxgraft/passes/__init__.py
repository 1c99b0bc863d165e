"""The built-in passes, which run after the user's."""
