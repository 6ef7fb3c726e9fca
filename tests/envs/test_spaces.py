import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from mpirl import UsageError
from mpirl.envs.actions import ActionScale
from mpirl.envs.spaces import ObservationLayout

SHAPES = st.lists(st.integers(1, 3), max_size=3).map(tuple)
SPACES = st.recursive(
    st.builds(
        lambda shape, dtype: spaces.Box(0, 9, shape, dtype),
        SHAPES,
        st.sampled_from([np.uint8, np.float64]),
    )
    | st.builds(
        lambda n, start: spaces.Discrete(n, start=start), st.integers(1, 4), st.integers(-2, 2)
    )
    | st.builds(spaces.MultiDiscrete, st.lists(st.integers(1, 3), min_size=1, max_size=3))
    | st.builds(spaces.MultiBinary, st.integers(1, 3)),
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.lists(inner, min_size=1, max_size=3).map(
            lambda x: spaces.Dict(dict(zip("abc", x, strict=False)))
        )
    ),
    max_leaves=5,
)


@given(SPACES)
def test_any_space_flattens_as_gymnasium_does_also_from_its_description(space):
    space.seed(0)
    layout, sample = (
        ObservationLayout.from_description(ObservationLayout.of(space).describe()),
        space.sample(),
    )
    assert layout.size == spaces.flatdim(space)
    np.testing.assert_allclose(layout.encode(sample), spaces.flatten(space, sample), rtol=1e-6)


@given(st.lists(st.tuples(st.floats(-1e3, 1e3), st.floats(0, 1e3)), min_size=1, max_size=4))
def test_each_dimension_has_its_own_bounds(ranges):
    low, width = np.float32(ranges).T
    scale = ActionScale(low, low + width, "float32")
    for unit in (-1, 0, 0.5, 1):
        action = scale.to_env(np.full(len(low), unit, np.float32))
        assert action.dtype == np.float32
        assert ((low <= action) & (action <= low + width)).all()
        np.testing.assert_allclose(action, low + width * (unit + 1) / 2, atol=1e-3)


def test_spaces_without_a_flat_form_are_refused():
    with pytest.raises(UsageError, match="Text space"):
        ObservationLayout.of(spaces.Dict(words=spaces.Text(5)))
    with pytest.raises(UsageError, match="1,000,001 values"):
        ObservationLayout.of(spaces.Discrete(1_000_001))
