import pytest

from tegula.library.convolution import packing


@pytest.fixture
def copies_pay(monkeypatch):
    monkeypatch.setattr(packing, "WORTH_REPACKING", 0)
    monkeypatch.setattr("tegula.library.calls._plans", {})
