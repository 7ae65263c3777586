"""`headrace doctor`, which runs as a process of its own because it imports torch and opens the device."""
