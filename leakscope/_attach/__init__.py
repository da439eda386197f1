"""`leakscope attach`: watching a process that was started without leakscope."""
