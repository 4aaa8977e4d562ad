"""The processor as a device, and the threads that run its programs."""
