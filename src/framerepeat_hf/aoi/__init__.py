"""Add-One-In: repeat gains, their cache, the loss and the trainer."""
