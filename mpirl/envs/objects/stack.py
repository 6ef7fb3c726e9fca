"""The task in which Fetch stacks 2 to 4 blocks, on a table with a rim."""

from typing import Any

import mujoco
import numpy as np
from gymnasium.utils import EzPickle

from mpirl.envs.objects.actuation import require_within
from mpirl.envs.objects.fetch import FetchObjects

BLOCK_HEIGHT = 0.05
RIM_HEIGHT, RIM_THICKNESS = 0.05, 0.02


class FetchStack(FetchObjects):
    """The environment in which a Fetch robot stacks blocks on a base block that stays where it is,
    or places them on the table.

    With probability `stack_prob` the goals form a stack on the base block, and otherwise they lie
    on the table. `change_stack_order` shuffles which block belongs at which level.
    """

    def __init__(
        self,
        n_objects: int = 2,
        *,
        stack_prob: float = 0.5,
        change_stack_order: bool = False,
        **options: Any,
    ) -> None:
        require_within("n_objects", n_objects, 2, 4)
        require_within("stack_prob", stack_prob, 0.0, 1.0)
        self.stack_prob = stack_prob
        self.change_stack_order = change_stack_order
        super().__init__("PickAndPlace", n_objects, **options)
        EzPickle.__init__(
            self, n_objects, stack_prob=stack_prob, change_stack_order=change_stack_order, **options
        )

    def _edit(self, spec: Any) -> None:
        """Add the blocks to the MuJoCo model, and a rim around the table so that none falls off."""
        super()._edit(spec)
        table = spec.body("table0")
        top = table.geoms[0].size  # half of its length, width and height
        for axis in (0, 1):
            for side in (-1, 1):
                size = np.append(top[:2], RIM_HEIGHT / 2)
                size[axis] = RIM_THICKNESS / 2
                position = np.array([0.0, 0.0, top[2] + RIM_HEIGHT / 2])
                position[axis] = side * (top[axis] + RIM_THICKNESS / 2)
                table.add_geom(type=mujoco.mjtGeom.mjGEOM_BOX, size=size, pos=position)

    def _sample_goal(self) -> np.ndarray:
        count = len(self.object_names)
        rng = self.np_random
        levels = rng.permutation(count) if self.change_stack_order else np.arange(count)
        base = self.data.site(self.object_names[int(levels.argmin())]).xpos.copy()
        if rng.random() < self.stack_prob:
            by_level = base + np.outer(np.arange(count), [0, 0, BLOCK_HEIGHT])
        else:
            by_level = np.array(self._with_table_goals([base]))
        return by_level[levels].ravel()
