"""Which rows a probe learns from and is judged on: labels, splits and overlap."""
