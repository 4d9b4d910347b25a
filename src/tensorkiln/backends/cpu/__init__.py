"""The CPU back end: native vector code through LLVM."""
