"""Everything that reads a finished `Plan`: text, HTML, checks, differences and files."""
