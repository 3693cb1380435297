"""Storage, cache, device and validation utilities that all other packages share."""
