"""How models write tool calls, and the prompts for those whose templates do not show tools."""
