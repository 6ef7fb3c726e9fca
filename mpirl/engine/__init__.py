"""The training machinery that all algorithms share: the job, stages, learners and batches.

It contains no particular algorithm.
"""
