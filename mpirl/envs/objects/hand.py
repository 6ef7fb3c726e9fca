"""The Shadow hand's manipulation tasks with a block, an egg or a pen, which can be given actions of
its own.

If the object has no actions, each task equals the stock one of gymnasium-robotics.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from gymnasium.utils import EzPickle

from mpirl.envs.fast_robots.angles import with_z_angle_of
from mpirl.envs.fast_robots.hand import FastManipulation, are_single_poses
from mpirl.envs.objects.actuation import Actuation, ObjectAlone, Observation
from mpirl.envs.objects.welded import AT_REST, WeldedObjects
from mpirl.envs.robots import hand, rotations

JOINT_ACTIONS = 20
JOINT_VALUES = 48  # the joints' positions and velocities, with which an observation begins
OBJECT_VALUES = 13  # the object's velocity and pose, which follow
TARGET_RANGE = np.array([(-0.04, 0.04), (-0.06, 0.02), (0.0, 0.06)])
PARTS = {"Rotate": ["Rotate"], "Translate": ["Translate"], "Full": ["Rotate", "Translate"]}


class HandObject(WeldedObjects, FastManipulation, hand.MujocoManipulateEnv, EzPickle):
    """The environment in which the Shadow hand brings an object to a goal pose.

    `shape` is Block, Egg or Pen. `task` says which part of the pose counts: Rotate, Translate or
    Full.
    """

    object_names = ("object",)
    goal_quaternion = 3  # the index in a goal at which its quaternion begins

    def __init__(
        self,
        shape: str,
        task: str,
        *,
        target_rotation: str = "xyz",
        reward_type: str = "sparse",
        actuated: bool = False,
        obj_action_type: list[int] | None = None,
        observe_obj_grp: bool = False,
        **rendering: Any,
    ) -> None:
        options: dict[str, Any] = {
            "actuated": actuated,
            "obj_action_type": obj_action_type,
            "observe_obj_grp": observe_obj_grp,
        }
        if target_rotation not in ("xyz", "z", "parallel"):
            raise ValueError(f"target_rotation must be xyz, z or parallel, not {target_rotation}")
        self.shape = shape
        self.task = task
        self._parts = PARTS[task]
        self.actuation = Actuation(AT_REST, JOINT_ACTIONS, 1, **options)
        hand.MujocoManipulateEnv.__init__(
            self,
            model_path=f"hand/manipulate_{shape.lower()}.xml",
            target_position="ignore" if task == "Rotate" else "random",
            target_rotation=target_rotation,
            target_position_range=TARGET_RANGE,
            reward_type=reward_type,
            randomize_initial_rotation=shape != "Pen",
            distance_threshold=0.05 if shape == "Pen" else 0.01,
            **rendering,
        )
        self.action_space = self.actuation.action_space
        options |= rendering
        EzPickle.__init__(
            self, shape, task, target_rotation=target_rotation, reward_type=reward_type, **options
        )

    def object_tasks(self) -> list[Callable[[], ObjectAlone]]:
        """Return factories of the environments in which the held object is self-moving and
        learns to reach goals. The Full task has two: for rotation and for translation.
        """
        return [partial(self._object_task, part) for part in self._parts]

    def whole_object_task(self) -> ObjectAlone:
        """Make the environment in which the held object is self-moving and must reach its whole
        goal pose, and not only the rotation or the position.
        """
        return self._object_task(self.task)

    def object_views(self, observation: Observation) -> list[Observation]:
        """Convert the hand's observation into the held object's, by setting the joint values to 0.

        The list repeats it for each environment of `object_tasks`.
        """
        view = observation["observation"][..., : JOINT_VALUES + OBJECT_VALUES].copy()
        view[..., :JOINT_VALUES] = 0
        return [observation | {"observation": view}] * len(self._parts)

    def _object_task(self, part: str) -> ObjectAlone:
        env = HandObject(
            self.shape,
            part,
            target_rotation=self.target_rotation,
            actuated=True,
            obj_action_type=self.actuation.components,
        )
        return ObjectAlone(env, 0.0, steps=100)

    def _goal_distance(self, goal_a: np.ndarray, goal_b: np.ndarray) -> Any:
        """Return the distance and the angle between two poses, or batches of them."""
        if self.shape == "Pen" and are_single_poses(goal_a, goal_b):
            goal_a = np.concatenate([goal_a[:3], with_z_angle_of(goal_b[3:], goal_a[3:])])
        elif self.shape == "Pen":  # the stock code for this is wrong on a batch
            angles = rotations.quat2euler(goal_a[..., 3:])
            angles[..., 2] = rotations.quat2euler(goal_b[..., 3:])[..., 2]
            goal_a = np.concatenate([goal_a[..., :3], rotations.euler2quat(angles)], axis=-1)
        distance, angle = super()._goal_distance(goal_a, goal_b)
        if self.task == "Translate":
            angle = np.zeros_like(angle)
        return distance, angle
