"""From a captured graph to functional ATen, and from there back to writes in place."""
