from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tandem.engine.pool import PagePool


@given(st.lists(st.tuples(st.sampled_from(["take", "share", "release"]), st.integers(0, 99)), max_size=80))
def test_a_page_is_free_exactly_when_nobody_holds_it(actions):
    pool, held = PagePool(6), []
    for action, choice in actions:
        if action == "take" and pool.num_free:
            page = pool.take()
            assert page not in held and 0 <= page < 6
            held.append(page)
        elif action == "share" and held:
            held.append(held[choice % len(held)])
            pool.share(held[-1:])
        elif action == "release" and held:
            pool.release([held.pop(choice % len(held))])
        assert pool.num_free == 6 - len(set(held))
        assert all(pool.is_shared(page) == (count > 1) for page, count in Counter(held).items())


def test_a_second_release_is_caught():
    pool = PagePool(1)
    pool.release([page := pool.take()])
    with pytest.raises(AssertionError, match="twice"):
        pool.release([page])
