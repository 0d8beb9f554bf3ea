"""Layouts and meshes: how a value lies on the devices."""
