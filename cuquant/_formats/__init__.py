"""What codes, scales and rotations mean, as frozen records."""
