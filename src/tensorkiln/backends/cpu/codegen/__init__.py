"""Writing LLVM IR: a typed builder, arithmetic, and the support code of every program."""
