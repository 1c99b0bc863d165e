"""All that reaches into Dynamo: our own frame, guards as data, and layer reuse."""
