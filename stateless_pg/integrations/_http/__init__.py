"""What the clients of engines' servers share."""
