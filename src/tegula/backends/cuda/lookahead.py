"""What the placing of barriers asks about an atomic."""

from tegula.backends.cuda.schedule.ordering import acquires_or_releases

__all__ = ["acquires_or_releases"]
