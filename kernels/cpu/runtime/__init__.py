"""Running a table of ops on a pool of threads."""
