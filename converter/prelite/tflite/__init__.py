"""The flatbuffer: reading it, editing it, and writing it as C source."""
