"""Other libraries' functions, under their names and with their arguments."""
