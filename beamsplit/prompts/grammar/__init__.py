"""The grammars that hold a reply to its tools or its response format."""
