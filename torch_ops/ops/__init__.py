"""One file per operator: its function, its ATen twin, its autograd and its fake."""
