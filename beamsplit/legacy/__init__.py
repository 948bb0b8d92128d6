"""What only users of older servers need: their checkpoint formats, and launching TGI."""
