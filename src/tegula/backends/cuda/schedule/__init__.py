"""When each load starts, who starts it, and what runs while it or a product is in flight. loops.py has the order."""
