"""What each kind of block holds, as plain data: its weights, its cache and its slice for a rank."""
