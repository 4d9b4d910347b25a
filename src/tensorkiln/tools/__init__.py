"""What the command line does besides parsing and printing."""
