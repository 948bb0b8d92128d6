"""`beamsplit verify`: checks a running server from outside, over plain HTTP."""
