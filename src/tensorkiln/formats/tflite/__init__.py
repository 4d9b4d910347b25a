"""TFLite models: reading, writing, and what each target accepts."""
