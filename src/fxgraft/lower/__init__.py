"""From a captured graph to functional ATen."""
