"""`load` and the lazy views over what it opens. Imports every layer but loading."""
