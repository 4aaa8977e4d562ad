"""Arguments, specialisation, launches, caching and tuning."""
