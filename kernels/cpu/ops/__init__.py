"""The kernels: each op has a record of its arguments, a count of tasks and a function that runs one task."""
