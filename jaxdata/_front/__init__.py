"""What stands in front of the library: the config file. Uses only the public interface."""
