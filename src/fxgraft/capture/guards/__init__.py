"""Dynamo's guards as data, and what Dynamo relies on with no guard."""
