"""Bottom-up regions: superpixels, figure-ground segments, and the groups of pixels in a box."""
