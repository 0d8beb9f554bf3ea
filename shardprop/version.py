"""The release, which saved plans record."""

VERSION = "0.1.0"
