"""Weight sync: the inside of `stateless_pg.weights`."""
