"""Devices, streams and buffers: kernels and ops on a GPU with no framework installed."""

from tegula.driver.buffers import Buffer
from tegula.driver.listing import devices
from tegula.driver.streams import Stream

__all__ = ["Buffer", "Stream", "devices"]
