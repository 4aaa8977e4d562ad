"""What test_workers.py runs in a worker. It imports little, so that a worker starts quickly."""

import os
import time


class Service:
    def __init__(self, greeting):
        self.greeting = greeting.strip()

    def greet(self):
        return f"{self.greeting} {os.environ['WHOM']}"

    def refuse(self):
        raise ValueError("not today")

    def crash(self):
        print("last words", flush=True)
        os._exit(7)

    def hang(self):
        time.sleep(60)
