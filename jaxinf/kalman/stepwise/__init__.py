"""The filter as a step that stands alone: it needs no later observation, not even for its derivative."""
