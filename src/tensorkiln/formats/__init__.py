"""Readers and writers of model files, one package to a format."""
