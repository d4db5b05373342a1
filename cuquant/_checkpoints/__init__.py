"""Models and their formats: finding, reading and converting them. The caller does all printing."""
