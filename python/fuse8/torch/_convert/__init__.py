"""`convert`: it recognizes modules, changes their classes in place, reports on that and can undo it."""
