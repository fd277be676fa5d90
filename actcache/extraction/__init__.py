"""Running the model over rows, and writing what a store lacks."""
