"""Algorithms in which a robot learns from how its object would move by itself.

The object first learns a task of its own in simulation, with actuators that it does not really
have. An object's *view* is the part of the robot's observation that this task shows.
"""
