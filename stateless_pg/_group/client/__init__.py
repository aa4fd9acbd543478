"""One member's side of a group."""
