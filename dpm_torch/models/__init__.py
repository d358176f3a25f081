"""The DPM, its scorer, the scene classifier built on it, and their files."""
