"""What every layer shares: failures, deadlines and checks on arguments. It opens nothing."""
