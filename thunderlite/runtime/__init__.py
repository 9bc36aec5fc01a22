"""What happens on each call of a jitted function."""
