"""`leakscope fix`: small edits, each proved or rejected by running the program with it."""
