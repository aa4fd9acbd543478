"""What a member and the coordinator say to each other. docs/protocol.md describes it."""
