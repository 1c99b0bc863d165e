"""The rotary position embedding as one op."""
