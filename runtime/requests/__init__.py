"""From a request's fields to a `Request`, and from its events to a reply."""
