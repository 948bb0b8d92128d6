"""Small tools that any part of the program may use."""
