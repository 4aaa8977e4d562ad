import gc

import pytest

from tegula.passes.collector import collector_paused


def test_the_collector_resumes_after_an_error_and_not_after_an_inner_pause():
    with pytest.raises(KeyError), collector_paused():
        with collector_paused():
            pass
        assert not gc.isenabled()
        raise KeyError
    assert gc.isenabled()


def test_a_collector_that_the_program_has_stopped_stays_so():
    gc.disable()
    try:
        with collector_paused():
            pass
        assert not gc.isenabled()
    finally:
        gc.enable()
