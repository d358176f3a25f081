"""From an image to what models read: packed pyramids, GIST and spatial pyramids."""
