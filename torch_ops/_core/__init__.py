"""What every operator and module stands on: checks, ids, fixed state and registration."""
