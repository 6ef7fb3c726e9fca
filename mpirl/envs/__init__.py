"""This package makes and checks environments. Importing it registers our own as `mpirl/NAME`."""

from typing import Any

import gymnasium


def _register(name: str, entry_point: str, steps: int, **kwargs: Any) -> None:
    gymnasium.register(
        f"mpirl/{name}-v0", f"{__name__}.{entry_point}", max_episode_steps=steps, kwargs=kwargs
    )


_register("MountainCarGoal", "mountain_car:MountainCarGoal", 200)
_register("PointPush", "objects.point_push:PointPush", 40)
_register("PointPushFar", "objects.point_push:PointPush", 50, obj_range=0.5, distance=0.7)
_register("PointPushTwo", "objects.point_push:PointPush", 40, pushers=2)
_register("PointPushHeavy", "objects.point_push:PointPush", 40, pushers=2, needs_all=True)
_register("FetchHandOver", "objects.two_robots:HandOver", 50)
_register("FetchLongBar", "objects.two_robots:LongBar", 50)
_register("PointGoal", "tasks.point:PointGoal", 20)
for _hidden in ("Direction", "Velocity"):
    _register(f"HalfCheetah{_hidden}", "tasks.cheetah:Cheetah", 200, hidden=_hidden.lower())
for _task in ("Push", "PickAndPlace", "Slide"):
    _register(f"Fetch{_task}", "objects.fetch:FetchObjects", 50, task=_task)
    for _count in (2, 3, 4):
        _options: dict[str, Any] = {"task": _task, "n_objects": _count}
        _register(f"Fetch{_task}{_count}", "objects.fetch:FetchObjects", 50 * _count, **_options)
for _count, _steps in ((2, 50), (3, 100), (4, 100)):
    _register(f"FetchStack{_count}", "objects.stack:FetchStack", _steps, n_objects=_count)
for _shape in ("Block", "Egg", "Pen"):
    for _task in ("Rotate", "Translate", "Full"):
        _register(f"Hand{_shape}{_task}", "objects.hand:HandObject", 100, shape=_shape, task=_task)
