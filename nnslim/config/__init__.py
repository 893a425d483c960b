"""Options, their parsing, requirements and recipes."""
