"""From a file or a dataset to requests, as a stream."""
