"""The release, which saved plans record."""

VERSION = "0.8.0"
