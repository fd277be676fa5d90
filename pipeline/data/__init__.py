"""Data that a study makes: ciphers, keyword stress sets and contrast pairs."""
