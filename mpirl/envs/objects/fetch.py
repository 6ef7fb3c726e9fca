"""The Fetch robot's manipulation tasks with 1 to 4 objects, which can be given actions of their
own.

With one object that has no actions, each task equals the stock one of gymnasium-robotics.
"""

from collections.abc import Callable
from typing import Any

import mujoco
import numpy as np
from gymnasium.utils import EzPickle

from mpirl.envs.fast_robots.fetch import FastFetch
from mpirl.envs.objects.actuation import Actuation, ObjectAlone, Observation, require_within
from mpirl.envs.objects.welded import AT_REST, WeldedObjects
from mpirl.envs.robots import fetch

THRESHOLD = 0.05  # metres from the goal that count as a success
VIEW_SIZE = 25  # values in the observation of one robot with one object
CLEARANCE = 0.1  # the least distance of an object's start from the gripper
SPACING = 0.07  # the least distance between two objects' starts, or their goals
COLOURS = ((1, 0, 0, 1), (0, 0.7, 0, 1), (0, 0.3, 1, 1), (1, 0.8, 0, 1))
_ON_THE_TABLE = {"gripper_extra_height": 0.0, "block_gripper": True, "target_in_the_air": False}
_NEAR = {"target_offset": 0.0, "obj_range": 0.15, "target_range": 0.15}
TASKS: dict[str, dict[str, Any]] = {
    "Push": {"model_path": "fetch/push.xml", **_ON_THE_TABLE, **_NEAR},
    "PickAndPlace": {
        "model_path": "fetch/pick_and_place.xml",
        "gripper_extra_height": 0.2,
        "block_gripper": False,
        "target_in_the_air": True,
        **_NEAR,
    },
    "Slide": {
        "model_path": "fetch/slide.xml",
        **_ON_THE_TABLE,
        "gripper_extra_height": -0.02,
        "target_offset": np.array([0.4, 0.0, 0.0]),
        "obj_range": 0.1,
        "target_range": 0.3,
    },
}


class FetchObjects(WeldedObjects, FastFetch, fetch.MujocoFetchEnv, EzPickle):
    """The environment in which a Fetch robot pushes, slides, or picks and places 1 to 4 objects.

    The observation has the stock task's fields, each of which lists all objects in turn. A goal
    lists a position for each object.
    """

    def __init__(
        self,
        task: str,
        n_objects: int = 1,
        *,
        obj_range: float | None = None,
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
        stock = TASKS[task] | ({} if obj_range is None else {"obj_range": obj_range})
        require_within("n_objects", n_objects, 1, len(COLOURS))
        require_within("obj_range", stock["obj_range"], 0.1, 0.2)  # so that all find a place
        if reward_type not in ("sparse", "dense", "per_object"):
            raise ValueError(f"reward_type must be sparse, dense or per_object, not {reward_type}")
        self.task = task
        self.object_names = [f"object{i}" for i in range(n_objects)]
        self.actuation = Actuation(AT_REST, 4 * len(self.robots), n_objects, **options)
        base = 0.05 if task == "Slide" else 0.405
        x, y, z = (1.7, 1.1, 0.41) if task == "Slide" else (1.25, 0.53, 0.4)
        start: dict[str, Any] = {"robot0:slide0": base, "robot0:slide1": 0.48, "robot0:slide2": 0}
        for number, name in enumerate(self.object_names):  # out of the arm's way
            start[f"{name}:joint"] = [x + SPACING * number, y, z, 1, 0, 0, 0]
        fetch.MujocoFetchEnv.__init__(
            self,
            has_object=True,
            n_substeps=20,
            distance_threshold=THRESHOLD,
            initial_qpos=start,
            reward_type=reward_type,
            **stock | rendering,
        )
        self.action_space = self.actuation.action_space
        options |= rendering
        EzPickle.__init__(
            self, task, n_objects, obj_range=obj_range, reward_type=reward_type, **options
        )

    def compute_reward(self, achieved_goal: np.ndarray, goal: np.ndarray, info: Any) -> Any:
        """Return Fetch's reward, or with `per_object`, -1 for each object off its goal."""
        if self.reward_type != "per_object":
            return super().compute_reward(achieved_goal, goal, info)
        errors = (achieved_goal - goal).reshape(*goal.shape[:-1], -1, 3)
        return -(np.linalg.norm(errors, axis=-1) > THRESHOLD).sum(axis=-1, dtype=np.float32)

    def object_tasks(self) -> list[Callable[[], ObjectAlone]]:
        """Return a list of one factory, for the environment in which a self-moving object learns
        to reach goals without the robot. It serves all of the objects.

        In it, the robot's constant action takes the arm out of the way.
        """
        options = {"obj_range": self.obj_range, "obj_action_type": self.actuation.components}
        return [lambda: ObjectAlone(FetchObjects(self.task, actuated=True, **options), 1.0, 50)]

    def object_views(self, observation: Observation) -> list[Observation]:
        """Convert the robot's observation into one for each manipulated object, as that object
        would observe the world if it were the agent.

        It has the stock layout, with nothing of the robot, and the goal in the gripper's place.
        """
        own = observation["observation"]
        count = len(self.object_names)
        grip_velocity = own[..., 5 + 15 * count : 8 + 15 * count]
        views = []
        for first in range(0, 3 * count, 3):
            position, angles, velocity, spin = (
                own[..., start + first : start + first + 3]
                for start in (3, 5 + 6 * count, 5 + 9 * count, 5 + 12 * count)
            )
            goal = observation["desired_goal"][..., first : first + 3]
            view = np.zeros((*own.shape[:-1], VIEW_SIZE), dtype=own.dtype)
            view[..., 3:6] = position
            view[..., 6:9] = goal - position
            view[..., 11:14] = angles
            view[..., 14:17] = -(velocity + grip_velocity)  # the goal's, as the object sees it
            view[..., 17:20] = spin
            views.append({"observation": view, "achieved_goal": position, "desired_goal": goal})
        return views

    def _edit(self, spec: Any) -> None:
        """Add further objects to the MuJoCo model as copies of the first, with goal markers."""
        first = spec.body("object0")
        geom = first.geoms[0]
        marker = spec.site("target0")
        properties = {
            key: getattr(geom, key) for key in ("type", "size", "mass", "friction", "condim")
        }
        for name, colour in list(zip(self.object_names, COLOURS, strict=False))[1:]:
            body = spec.worldbody.add_body(name=name, pos=first.pos)
            damping = first.joints[0].damping
            body.add_joint(name=f"{name}:joint", type=mujoco.mjtJoint.mjJNT_FREE, damping=damping)
            body.add_geom(name=name, rgba=colour, **properties)
            body.add_site(name=name)
            target = name.replace("object", "target")
            spec.body("floor0").add_site(name=target, size=marker.size, rgba=colour)

    def _reset_sim(self) -> bool:
        data = self.data
        data.time = self.initial_time
        data.qpos = self.initial_qpos
        data.qvel = self.initial_qvel
        for name, place in zip(self.object_names, self._start_places(), strict=True):
            data.joint(f"{name}:joint").qpos[:2] = place
        mujoco.mj_forward(self.model, data)
        return True

    def _start_places(self) -> list[np.ndarray]:
        """Draw each object's x and y at the start, clear of the gripper and of each other."""
        grip = self.initial_gripper_xpos[:2]
        places: list[np.ndarray] = []
        while len(places) < len(self.object_names):
            place = grip + self.np_random.uniform(-self.obj_range, self.obj_range, size=2)
            if np.linalg.norm(place - grip) >= CLEARANCE and self._is_clear_of(place, places):
                places.append(place)
        return places

    def _sample_goal(self) -> np.ndarray:
        """Draw a goal for each object. At most one is in the air, since there is one gripper."""
        goals = [super()._sample_goal()]
        goals = self._with_table_goals(goals)
        return np.concatenate(self.np_random.permutation(goals) if len(goals) > 1 else goals)

    def _with_table_goals(self, goals: list[np.ndarray]) -> list[np.ndarray]:
        """Add goals on the table, clear of the others, until each object has one."""
        while len(goals) < len(self.object_names):
            goal = np.append(super()._sample_goal()[:2], self.height_offset)
            if self._is_clear_of(goal, goals):
                goals = [*goals, goal]
        return goals

    @staticmethod
    def _is_clear_of(place: np.ndarray, others: list[np.ndarray]) -> bool:
        return all(np.linalg.norm(place - other) >= SPACING for other in others)

    def _render_callback(self) -> None:
        """Move the visual goal markers to the current goals, before a frame is rendered."""
        floor = self.model.body("floor0").pos
        for number, goal in enumerate(self.goal.reshape(-1, 3)):
            self.model.site(f"target{number}").pos = goal - floor
        mujoco.mj_forward(self.model, self.data)
