"""The processes that hold native code, and their jobs."""
