"""Computes with single rotations, with the bits of gymnasium-robotics' functions for batches.

Python's floats add and multiply as numpy does, and much sooner for a few numbers. The trigonometric
functions must be numpy's, since on some CPUs they round differently from those of `math`.
"""

import math
import sys
from collections.abc import Sequence

import numpy as np

_EPSILON = sys.float_info.epsilon


def euler_angles(matrix: Sequence[float]) -> list[float]:
    """Return the angles about x, y and z of a rotation matrix, which is given row after row."""
    xx, xy, xz, yx, yy, yz, _, _, zz = matrix
    cos_y = math.sqrt(zz * zz + yz * yz)
    about_y = -np.arctan2(-xz, cos_y)
    if cos_y > 4 * _EPSILON:
        return [-np.arctan2(yz, zz), about_y, -np.arctan2(xy, xx)]
    return [0.0, about_y, -np.arctan2(-yx, yy)]  # in gimbal lock, x and z are the same axis


def angle_between(first: np.ndarray, second: np.ndarray) -> float:
    """Return the angle, from 0 to 2π, of the rotation between two unit quaternions."""
    w, x, y, z = (first * second).tolist()
    return 2 * np.arccos(min(max(w + x + y + z, -1.0), 1.0))


def with_z_angle_of(other: np.ndarray, quaternion: np.ndarray) -> np.ndarray:
    """Return `quaternion` with its Euler angle about z replaced by that of `other`."""
    about_x, about_y, _ = euler_angles(_matrix_of(quaternion))
    _, _, about_z = euler_angles(_matrix_of(other))
    halves = about_x / 2, -about_y / 2, about_z / 2
    sin_x, sin_y, sin_z = map(np.sin, halves)
    cos_x, cos_y, cos_z = map(np.cos, halves)
    return np.array(
        [
            cos_y * (cos_z * cos_x) + sin_y * (sin_z * sin_x),
            cos_y * (cos_z * sin_x) - sin_y * (sin_z * cos_x),
            -(cos_y * (sin_z * sin_x) + sin_y * (cos_z * cos_x)),
            cos_y * (sin_z * cos_x) - sin_y * (cos_z * sin_x),
        ]
    )


def _matrix_of(quaternion: np.ndarray) -> list[float]:
    """Return the rotation matrix of a quaternion of any length, row after row."""
    squared_length = float((quaternion * quaternion).sum())
    if not squared_length > _EPSILON:
        return np.eye(3).ravel().tolist()
    w, x, y, z = quaternion.tolist()
    scale = 2 / squared_length
    wx, wy, wz = w * (x * scale), w * (y * scale), w * (z * scale)
    xx, xy, xz = x * (x * scale), x * (y * scale), x * (z * scale)
    yy, yz, zz = y * (y * scale), y * (z * scale), z * (z * scale)
    return [
        *(1 - (yy + zz), xy - wz, xz + wy),
        *(xy + wz, 1 - (xx + zz), yz - wx),
        *(xz - wy, yz + wx, 1 - (xx + yy)),
    ]
