"""Target strings, and the lanes, registers, caches and cores that they stand for."""
