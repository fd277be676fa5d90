"""`probes explain`: a page that colours every token by its score."""
