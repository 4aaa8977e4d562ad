"""Devices, streams and buffers."""
