"""The HTTP dialects, each a translation to one request type and from one event stream."""
