"""The release, which saved plans record."""

VERSION = "0.6.0"
