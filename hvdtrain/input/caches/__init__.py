"""Caches of decoded images, on the host or on the device. Neither changes a pixel."""
