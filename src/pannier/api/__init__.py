"""The HTTP interface: three dialects, each a translation to and from one request type and one event stream."""
