"""What is printed about a solved network."""
