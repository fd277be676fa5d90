"""The LLM classifier, and the fine-tuning behind it and the cipher adapters."""
