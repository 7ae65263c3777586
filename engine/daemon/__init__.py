"""The shared engine's process, which serves every caller on its host."""
