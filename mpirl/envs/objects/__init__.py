"""Environments for the object methods, whose objects can be actuated: moved by their own actions.

An object's view is the observation that it would get in a task of its own, without the robot.
"""
