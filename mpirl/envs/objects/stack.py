"""Fetch stacks 2 to 4 blocks, on a table with a rim."""

from typing import Any

import mujoco
import numpy as np
from gymnasium.utils import EzPickle

from mpirl.envs.objects.actuation import require_within
from mpirl.envs.objects.fetch import FetchObjects

BLOCK_HEIGHT = 0.05
RIM_HEIGHT, RIM_THICKNESS = 0.05, 0.02


class FetchStack(FetchObjects):
    """The base block stays. With chance `stack_prob` the others belong on it, else on the table."""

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
        self.stack_prob, self.change_stack_order = stack_prob, change_stack_order
        super().__init__("PickAndPlace", n_objects, **options)
        EzPickle.__init__(
            self, n_objects, stack_prob=stack_prob, change_stack_order=change_stack_order, **options
        )

    def _edit(self, spec: Any) -> None:
        super()._edit(spec)
        table = spec.body("table0")
        top = table.geoms[0].size
        for axis in (0, 1):
            for side in (-1, 1):
                size, position = np.append(top[:2], RIM_HEIGHT / 2), np.zeros(3)
                size[axis], position[2] = RIM_THICKNESS / 2, top[2] + RIM_HEIGHT / 2
                position[axis] = side * (top[axis] + RIM_THICKNESS / 2)
                table.add_geom(type=mujoco.mjtGeom.mjGEOM_BOX, size=size, pos=position)

    def _sample_goal(self) -> np.ndarray:
        count, rng = len(self.object_names), self.np_random
        ranks = rng.permutation(count) if self.change_stack_order else np.arange(count)
        base = self.data.site(self.object_names[int(ranks.argmin())]).xpos.copy()
        if rng.random() < self.stack_prob:
            by_rank = base + np.outer(np.arange(count), [0, 0, BLOCK_HEIGHT])
        else:
            by_rank = np.array(self._with_table_goals([base]))
        return by_rank[ranks].ravel()
