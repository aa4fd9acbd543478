"""A push by plan: any senders, any layouts, and each byte straight to the rank that needs it."""
