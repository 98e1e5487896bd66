"""One rank's records and its step."""
