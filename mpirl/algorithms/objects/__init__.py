"""Algorithms for robot manipulation, in which the robot learns from how the manipulated object
would move if it could move by itself.

In simulation, the object gets actuators that it does not really have, and first learns to reach
goals with them. An object's *view* is what it observes in that task, and is computed from the
robot's observation.
"""
