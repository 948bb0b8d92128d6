"""From a conversation to tokens, and from generated text back to a reply."""
