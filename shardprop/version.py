"""The release, which saved plans record."""

VERSION = "0.2.0"
