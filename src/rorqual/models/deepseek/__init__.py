"""What DeepSeek V4 and V4.1 have in common."""
