"""Each library behind one interface. A module is imported only in the ranks that use it."""
