"""The release, which saved plans record."""

VERSION = "0.3.0"
