"""What algorithms are built on: the job, stages, learners and batches. It knows no method."""
