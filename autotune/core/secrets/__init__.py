"""Finding secrets by their origin, name or shape, and keeping them out of all that is written."""
