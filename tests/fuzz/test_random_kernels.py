import pytest

from tests.fuzz import comparison
from tests.fuzz.comparison import check, failure, shrink
from tests.fuzz.generator import generate


@pytest.mark.parametrize("seed", range(12))
def test_a_random_kernel_gives_the_interpreters_result(backend, seed):
    check(generate(seed), backend.name)


@pytest.mark.parametrize("seed", range(12, 40))
def test_more_random_kernels(host_backend, seed):
    check(generate(seed), host_backend.name)


def test_a_seed_always_gives_the_same_kernel():
    assert generate(5) == generate(5) != generate(6)


def test_a_wrong_pass_is_caught_and_its_kernel_shrinks(monkeypatch):
    def lose_stores(kernel):
        kernel.body.ops = [op for op in kernel.body.ops if op.name != "store"]

    monkeypatch.setattr(comparison, "PASSES", [lose_stores])
    cases = [case for case in map(generate, range(40)) if case.source.count("\n    tl.store") > 1]
    case = min(cases, key=lambda case: len(case.source))
    smaller = shrink(case, "interpreter")
    assert "pass 0, lose_stores" in str(failure(smaller, "interpreter"))
    assert smaller.source.count("tl.store") == 1 < case.source.count("tl.store")
