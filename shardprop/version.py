"""The release, which saved plans record."""

VERSION = "0.7.0"
