"""`probe-pipeline guard`: from one labelled file to a calibrated guard and its report."""
