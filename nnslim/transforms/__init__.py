"""One transform for each kind of search dimension."""
