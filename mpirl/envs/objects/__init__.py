"""Robot manipulation environments whose objects can be actuated: moved by actions of their own.

An object's view is the observation that it would get in a task of its own, without the robot.
"""
